"""With `--batch-invariant`, a picture has the same bits alone, in any batch, and from `generate`.

Bytes would hide nearly every change in the last bit of an f32. So the DiT here draws its own rounding errors: its last
layer adds up each normalised token, which gives zero but for rounding, and magnifies that. A change in any bit of a
token then gives another picture.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests import invariance
from tests.adapted import Adapted, load_adapters, pixels, using
from tests.batching import generate_in_one_batch
from tests.caching import cached
from tests.process import DEVICE, launch
from tests.reference.adapters import ATTENTION_AND_MLPS
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.client import Request

MAGNIFICATION = 2**20 if DEVICE == "cpu" else 2**5
"""Brings that rounding error, of f32 or of bf16, to about one."""
PLAIN = Request("a red kettle", 48, 48, steps=2, true_cfg_scale=1.0)
GUIDED = replace(PLAIN, prompt="a wooden table", width=32, height=80, true_cfg_scale=3.0, negative_prompt="blurry")
ONE_TOKEN = replace(PLAIN, prompt="a", width=16, height=16, seed=1)


@pytest.fixture(scope="module")
def magnified(tmp_path_factory):
    def magnify(name, values):
        if name.startswith("norm_out."):
            values.zero_()
        elif name == "proj_out.weight":
            values.fill_(MAGNIFICATION)

    folder = tmp_path_factory.mktemp("magnified")
    write_checkpoint(folder, Recipe("qwen-image", tiny=True), edit_dit=magnify)
    return Adapted(folder, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def requests(magnified):
    """In FP8, a layer that has a LoKr takes its input unrounded, which a LoRA in the same pass would then read too."""
    lora, lokr = (magnified.adapter(form, layers=ATTENTION_AND_MLPS) for form in ["ai-toolkit", "lokr"])
    return [
        PLAIN,
        GUIDED,
        ONE_TOKEN,
        cached(replace(PLAIN, seed=2), "cache_dit", residual_diff_threshold=1, max_warmup_steps=1),
        using(lora, request=GUIDED),
        using(lora, request=ONE_TOKEN),
        using(lokr, lora, request=PLAIN),
    ]


def changed_in_mixes(server, requests):
    """Return the requests whose pictures differ between being drawn alone, and in one batch in either of two orders.

    The batches come first, so the embeddings that the server keeps are those of prompts that were encoded together.
    """
    load_adapters(server, requests)
    mixed, rng = [], random.Random(0)
    for _ in range(2):
        mix = rng.sample(requests, len(requests))
        mixed += zip(mix, generate_in_one_batch(server, mix), strict=True)
    alone = {request: pixels(server.generate(request)) for request in requests}
    return {request for request, reply in mixed if not np.array_equal(pixels(reply), alone[request])}


def test_one_rank_gives_the_same_bits_alone_in_a_batch_and_from_generate(magnified, requests, tmp_path):
    with magnified.serve("--batch-invariant") as server:
        assert changed_in_mixes(server, requests) == set()
        served = pixels(server.generate(GUIDED))
        nudged = replace(GUIDED, true_cfg_scale=float(np.nextafter(np.float32(3), np.float32(4))))
        assert DEVICE != "cpu" or not np.array_equal(pixels(server.generate(nudged)), served), (
            "a last bit does not show"
        )

    fields = ["--size=32x80", "--steps=2", "--seed=42", "--true-cfg-scale=3", "--negative-prompt=blurry"]
    flags = ["--model", magnified.checkpoint, "--device", DEVICE, "-o", tmp_path / "out.png", *fields]
    with launch("generate", GUIDED.prompt, *flags, OMNI_BATCH_INVARIANT="true") as process:
        process.succeeds()
    assert np.array_equal(np.array(Image.open(tmp_path / "out.png")), served)


def test_two_ranks_in_fp8_give_the_same_bits_alone_and_in_a_batch(magnified, requests):
    """The batches are long enough to be cut into chunks, and most of the requests alone are not."""
    with magnified.serve("--batch-invariant", "--usp=2", "--chunk-tokens=5", "--quantization=fp8") as server:
        assert changed_in_mixes(server, requests) == set()


def test_the_check_of_random_mixes_refuses_weights_that_would_hide_any_change(checkpoint_for, capsys):
    line = [str(checkpoint_for(Recipe("flux2-klein-base-4b", tiny=True))), "--mixes=1", "--requests=5", "--side=48"]
    assert invariance.main(line) == 0
    assert "1 of 1 mixes shared a pass" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="hardly depend on the seed"):
        invariance.main([*line, "--", "--load-format=dummy"])
