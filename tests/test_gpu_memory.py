"""A rank's memory at the models' real sizes: what `plan` predicts, and what parallelism saves. Needs a GPU."""

import re

import pytest

from bench.memory import GpuGauge, watch_peak
from tests.process import DEVICE, draw, launch
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.replies import metrics

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def mebibytes(folder, layout, size=None):
    """Return the most weights that a rank holds and, after an image of `size`, the most memory beside them."""
    with launch(folder, "--load-format", "dummy", "--share-gpu", *layout.split(), OMNI_DEVICE=DEVICE) as server:
        server.await_health()
        if size:
            assert draw(server.port, size=size, num_inference_steps=1).status == 200
            assert draw(server.port).status == 200  # by when every rank has reported its peak
        weights = max(map(int, re.findall(r"holding (\d+) MiB of weights", server.stderr)))
        return weights, metrics(server.port)["peak_memory_mb"] - weights


def fill_caches(port):
    """The prediction has room for 32 prompts of the greatest length, and for the modulation of 200 steps."""
    for index in range(32):
        prompt = f"{index} " + "a b " * 1000
        assert draw(port, prompt=prompt, size="256x256", num_inference_steps=1 + index % 20).status == 200


@pytest.mark.parametrize("flags", ["", "-q fp8"])
@pytest.mark.parametrize("model", ["z-image-turbo", "qwen-image"])
def test_a_model_runs_in_the_memory_that_plan_prints_and_needs_nearly_all_of_it(tmp_path, model, flags):
    write_checkpoint(tmp_path, Recipe(model), device=None)
    with launch("plan", tmp_path, *flags.split()) as plan:
        plan.succeeds()
        # The printed figure is rounded to a tenth.
        predicted = float(re.search(r"^one rank +([\d.]+)", plan.stdout, re.MULTILINE)[1])
        cap = predicted + 0.05
    limited = ["--load-format", "dummy", "--max-gpu-memory", cap, "--offload", "none", *flags.split()]
    with watch_peak(GpuGauge()) as peak, launch(tmp_path, *limited, OMNI_DEVICE=DEVICE) as server:
        fill_caches(server.port)
        assert draw(server.port, size="1024x1024", guidance_scale=4, true_cfg_scale=4).status == 200
        measured = peak() / 2**30
    print(f"{model} {flags}: {predicted} GiB predicted, {measured:.2f} measured")
    assert predicted / 1.05 <= measured <= cap


def test_two_tensor_ranks_each_hold_half_the_weights(tmp_path):
    write_checkpoint(tmp_path, Recipe("z-image-turbo"), device=None)
    (whole, _), (half, _) = (mebibytes(tmp_path, layout) for layout in ("", "-tp 2"))
    print(f"-tp 2: {half} of {whole} MiB, {half / whole:.1%}")
    assert half <= 0.55 * whole


def test_four_ranks_each_decode_in_a_quarter_of_the_memory(tmp_path):
    # The decoder needs more memory than the DiT, so the peak is its own.
    write_checkpoint(tmp_path, Recipe("z-image-turbo", dit_layers=1, text_layers=2), device=None)
    (_, whole), (_, quarter) = (mebibytes(tmp_path, layout, "2048x2048") for layout in ("", "--usp 4"))
    print(f"4 ranks decoding: {quarter:.0f} of {whole:.0f} MiB, {quarter / whole:.1%}")
    assert quarter <= 0.35 * whole
