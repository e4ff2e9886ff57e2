"""`--quantize-attention` changes the DiT's attention alone, and by little, on every layout.

With OMNI_TEST_DEVICE=cuda the layouts run on a Hopper GPU.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.process import launch
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.client import Request
from tests.reference.launcher import Launcher
from tests.reference.matching import relative_error
from tests.reference.pipeline import Reference
from tests.reference.stages import probe

FLAG = "--quantize-attention"
MODELS = ["z-image-turbo", "qwen-image"]
GUIDED = Request(width=48, height=80, steps=2, guidance=3.0, true_cfg_scale=3.0, negative_prompt="blurry")
# The second has fewer tokens than ranks, and the third more than a block of keys.
REQUESTS = (GUIDED, replace(GUIDED, width=16, height=16), Request(width=192, height=192, steps=1, guidance=0.0))


def recipe(model):
    return Recipe(model, tiny=True, dit_layers=2, real_heads=True)


@pytest.fixture(scope="module")
def pictures(pixels_for):
    """A function from a model and flags to the pixels of all `REQUESTS`."""
    return lambda model, *flags: pixels_for(recipe(model), REQUESTS, *flags)


@pytest.mark.parametrize("model", MODELS)
def test_only_the_dit_leaves_diffusers_and_by_less_than_in_fp8(checkpoint_for, model):
    folder = checkpoint_for(recipe(model))
    reference = Reference(folder)
    inputs = reference.stage_inputs(replace(GUIDED, width=192, height=192))
    plain, ours, fp8 = (probe(Launcher(folder, flags=flags), inputs) for flags in ([], [FLAG], ["-q", "fp8"]))
    assert all(np.array_equal(ours[stage], plain[stage]) for stage in ("embedding", "image"))
    exact = reference.velocity(inputs)
    errors = [relative_error(stages["velocity"], exact) for stages in (plain, ours, fp8)]
    assert 10 * errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("layout", ["--usp 2 --ring 2", "-tp 2"])
@pytest.mark.parametrize("model", MODELS)
def test_a_layout_stays_near_one_rank(pictures, model, layout):
    plain, alone, spread = pictures(model), pictures(model, FLAG), pictures(model, FLAG, *layout.split())
    rounding = relative_error(alone, plain)
    assert 0 < rounding < 0.02
    assert 0.5 < relative_error(spread, plain) / rounding < 1.5


@pytest.mark.parametrize("layout", ["", "--usp 4"])
def test_other_heads_are_refused_before_the_weights_load(tmp_path, layout):
    write_checkpoint(tmp_path, recipe("z-image-turbo"), None)
    config = tmp_path / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dim": 288, "axes_dims": [32, 32, 32]}))
    command = ["generate", "a kettle", "--model", tmp_path, "--load-format", "dummy", "-o", tmp_path / "out.png"]
    with launch(*command, FLAG, *layout.split()) as process:
        assert "the model's are 96: remove --quantize-attention" in process.error()
        assert "ready in" not in process.stderr
