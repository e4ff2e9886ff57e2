"""Ways in which the APIs of other diffusion servers have failed their users. Each test links to a report."""

import numpy as np
import pytest

from tests.process import draw
from tests.replies import error_of, metrics, pixels


@pytest.fixture(scope="module")
def port(turbo):
    return turbo.omni.port


@pytest.mark.parametrize(
    ("field", "value"), [("prompt", ""), ("prompt", "  "), ("size", "0x0"), ("size", "100000x10000")]
)
def test_bad_input_is_refused_before_any_worker_sees_it(port, field, value):
    """https://github.com/vllm-project/vllm-omni/issues/3649."""
    before = metrics(port)
    assert error_of(draw(port, **{field: value}), 400)["param"] == field
    assert metrics(port) - before == {"requests_failed_total:invalid": 1}


def test_a_blank_negative_prompt_is_valid(port):
    """https://github.com/vllm-project/vllm-omni/issues/3649."""
    assert draw(port, negative_prompt=" ", guidance_scale=2).status == 200


def test_zero_guidance_is_not_the_default(port, base):
    """https://github.com/vllm-project/vllm-omni/issues/4998.

    A negative prompt changes the picture exactly when a step has a second pass.
    """

    def is_guided(port, **fields):
        return not np.array_equal(*(pixels(draw(port, negative_prompt=text, **fields)) for text in ("fog", "a cat")))

    assert np.array_equal(pixels(draw(port)), pixels(draw(port, guidance_scale=0)))
    assert [is_guided(port, guidance_scale=scale) for scale in (None, 0, 1)] == [False, False, True]
    assert [is_guided(base.omni.port, guidance_scale=scale) for scale in (None, 0, 1)] == [True, False, True]
    assert not is_guided(port, true_cfg_scale=4)


def test_one_step_is_a_picture_and_none_is_refused(port):
    """https://github.com/huggingface/diffusers/issues/14411."""
    assert pixels(draw(port, num_inference_steps=1)).std() > 1
    for steps in (0, -1):
        assert error_of(draw(port, num_inference_steps=steps), 400)["param"] == "num_inference_steps"
