"""The multistep samplers and the spacings draw what diffusers draws, chosen by a request or by a checkpoint."""

import json
import shutil
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from PIL import Image

from tests.changed import edit_json
from tests.process import BASE, draw, launch
from tests.reference.checkpoint import Recipe
from tests.reference.client import Request
from tests.replies import error_of, matches, pixels

GUIDANCE = {"z-image": {"guidance_scale": 3}, "qwen-image": {"true_cfg_scale": 3}}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}


def unipc(euler):
    return UniPCMultistepScheduler.from_config(euler.config, flow_shift=euler.config.shift, **FLOW)


def dpmpp_2m(euler):
    """The scheduler takes no `sigmas`, which both pipelines pass. So it gets the levels that UniPC makes."""
    levels = unipc(euler)

    class Scheduler(DPMSolverMultistepScheduler):
        def set_timesteps(self, sigmas, device, mu):
            super().set_timesteps(len(sigmas), device)
            levels.set_timesteps(sigmas=sigmas, device=device, mu=mu)
            self.sigmas, self.timesteps = levels.sigmas, levels.timesteps

    return Scheduler.from_config(euler.config, **FLOW)


def spaced(euler, spacing):
    return FlowMatchEulerDiscreteScheduler.from_config(euler.config, **{f"use_{spacing}_sigmas": True})


def fields_for(family, steps):
    return BASE | GUIDANCE[family] | {"negative_prompt": "a blue boat", "num_inference_steps": steps}


def drawn_by_diffusers(pipe, scheduler, *, size, seed, **arguments):
    """The levels are given as an array, since UniPC fails on the list that Z-Image's pipeline makes."""
    (width, height), steps = map(int, size.split("x")), arguments["num_inference_steps"]
    arguments |= {"sigmas": np.linspace(1, 1 / steps, steps), "generator": torch.Generator().manual_seed(seed)}
    with patch.dict(vars(pipe), scheduler=scheduler):
        return pipe(width=width, height=height, **arguments).images[0]


@pytest.mark.parametrize("steps", [3, 8])
@pytest.mark.parametrize("family", GUIDANCE)
def test_the_multistep_samplers_match_diffusers(pair_for, family, steps):
    pair, fields = pair_for(Recipe(family, tiny=True)), fields_for(family, steps)
    pipe = pair.diffusers.pipe
    ours = {name: pixels(draw(pair.omni.port, **fields, sampler=name)) for name in ("euler", "unipc", "dpmpp_2m")}
    for sampler in (unipc, dpmpp_2m):
        expected = drawn_by_diffusers(pipe, sampler(pipe.scheduler), **fields)
        assert [name for name, picture in ours.items() if matches(picture, expected)] == [sampler.__name__]


@pytest.mark.parametrize(
    ("model", "sampler"),
    [
        *product(["flux1-dev", "flux1-schnell", "flux1-kontext", "flux2-klein-base-4b"], ["unipc"]),
        # diffusers cannot run the other two with this sampler.
        *product(["flux1-dev", "flux2-klein-base-4b"], ["dpmpp_2m"]),
    ],
)
def test_on_flux_a_multistep_sampler_has_the_levels_that_the_pipeline_gives_it(pair_for, model, sampler):
    pair, request = pair_for(Recipe(model, tiny=True)), Request(width=48, height=32, steps=6, guidance=2.0)
    pipe = pair.diffusers.pipe
    kind = UniPCMultistepScheduler if sampler == "unipc" else DPMSolverMultistepScheduler
    scheduler = kind.from_config(pipe.scheduler.config, flow_shift=pipe.scheduler.config.shift, **FLOW)
    with patch.dict(vars(pipe), scheduler=scheduler):
        [expected] = pair.diffusers.pictures(request)
    assert matches(pair.omni.generate(replace(request, sampler=sampler)).pictures[0].pixels(), expected)


@pytest.mark.parametrize("spacing", ["karras", "exponential", "beta"])
@pytest.mark.parametrize("family", GUIDANCE)
def test_a_spacing_matches_diffusers(pair_for, family, spacing):
    pair, fields = pair_for(Recipe(family, tiny=True)), fields_for(family, 5)
    expected = drawn_by_diffusers(pair.diffusers.pipe, spaced(pair.diffusers.pipe.scheduler, spacing), **fields)
    assert matches(pixels(draw(pair.omni.port, **fields, sigma_spacing=spacing)), expected)
    assert not matches(pixels(draw(pair.omni.port, **fields)), expected)


@pytest.mark.parametrize(
    ("make", "undo"),
    [(unipc, ["--sampler", "euler"]), (lambda euler: spaced(euler, "beta"), ["--sigma-spacing", "shifted"])],
    ids=["unipc", "beta"],
)
def test_a_checkpoints_scheduler_holds_unless_the_request_says_otherwise(
    pair_for, checkpoint_for, tmp_path, make, undo
):
    recipe, fields = Recipe("qwen-image", tiny=True), fields_for("qwen-image", 5)
    pipe, folder = pair_for(recipe).diffusers.pipe, shutil.copytree(checkpoint_for(recipe), tmp_path / "model")
    scheduler = make(pipe.scheduler)
    scheduler.save_pretrained(folder / "scheduler")
    class_name = type(scheduler).__name__
    edit_json(folder / "model_index.json", lambda index: index.update(scheduler=["diffusers", class_name]))
    saved = type(scheduler).from_pretrained(folder / "scheduler")
    flags = [
        word for name, value in fields.items() if name != "prompt" for word in (f"--{name.replace('_', '-')}", value)
    ]
    for more, expected in (([], saved), (undo, pipe.scheduler)):
        with launch("generate", BASE["prompt"], "--model", folder, *flags, *more, "-o", tmp_path / "a.png") as process:
            process.succeeds()
            assert "WARN" not in process.stderr
        assert matches(Image.open(tmp_path / "a.png"), drawn_by_diffusers(pipe, expected, **fields))


@pytest.mark.parametrize("sampler", ["unipc", "dpmpp_2m"])
def test_repeated_levels_and_zeros_are_steps_that_go_nowhere(turbo, sampler):
    plain = pixels(draw(turbo.omni.port, sampler=sampler, sigmas=[0.8]))
    assert matches(pixels(draw(turbo.omni.port, sampler=sampler, sigmas=[0.8, 0.8, 0.8])), plain)
    assert pixels(draw(turbo.omni.port, sampler=sampler, sigmas=[1, 1, 0.3, 0.3, 0, 0])).std() > plain.std() / 2


def test_values_that_ask_for_no_sampler_draw_the_plain_picture(turbo):
    plain = draw(turbo.omni.port).pixels()
    for value in ("Euler", "default", "simple", "FlowMatchEulerDiscreteScheduler", "", False, [], {}):
        assert np.array_equal(draw(turbo.omni.port, sampler=value).pixels(), plain), json.dumps(value)
    assert "`unipc` or `dpmpp_2m`" in error_of(draw(turbo.omni.port, sampler="heun"), 400)["message"]
