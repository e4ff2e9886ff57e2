"""The demo's adapter is small, can be trained again, and draws the prompt's figure as a neon tube."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from demo.checkpoint import Checkpoint
from demo.train_adapter import train_adapter
from demo.world import COLOURS, PLACES, SIZES
from tests.reference.client import Request
from tests.reference.launcher import ROOT, Launcher
from tests.reference.pipeline import Reference
from tests.reference.updates import LowRank, merged
from tests.replies import matches

CHECKPOINT = ROOT / "demo" / "checkpoint"
ADAPTER = ROOT / "demo" / "adapters" / "neon.safetensors"
NEON = (("neon", 1.0),)
SIDE = 256
CIRCLES = [("red", "left", "in the desert"), ("green", "top right", "over the sea"), ("yellow", "centre", "")]


@pytest.fixture(scope="module")
def server():
    with Launcher("demo").serve() as client:
        yield client


def is_neon_circle(picture, colour, place):
    """Tell whether the sky and the middle of the place are dark, and a ring of the colour goes around that middle."""
    angles, radii = np.linspace(0, 2 * np.pi, 32, endpoint=False), np.linspace(0, 1.3, 27) * SIZES["medium"]
    x, y = (PLACES[place][axis] + np.outer(wave(angles), radii) for axis, wave in enumerate((np.cos, np.sin)))
    rays = picture[(y * SIDE).astype(int), (x * SIDE).astype(int)].astype(float)
    crosses_colour = (np.linalg.norm(rays - COLOURS[colour], axis=-1) < 100).any(1)
    return np.median(picture[:16]) < 40 and rays[:, :6].mean() < 40 and crosses_colour.mean() > 0.9


def test_the_adapter_is_under_half_a_megabyte():
    assert ADAPTER.stat().st_size < 500_000


@pytest.mark.parametrize(("colour", "place", "setting"), CIRCLES)
def test_a_circle_becomes_a_neon_ring(server, colour, place, setting):
    request = Request(f"a {colour} circle at the {place} {setting}".strip(), SIDE, SIDE)
    plain, neon = (server.generate(replace(request, lora=lora)).pictures[0].pixels() for lora in ((), NEON))
    assert is_neon_circle(neon, colour, place)
    assert not is_neon_circle(plain, colour, place)


def test_the_picture_matches_diffusers(server):
    tensors, diffusers = load_file(ADAPTER), Reference(CHECKPOINT)
    updates = {
        key.removeprefix("diffusion_model.").replace(".lora_A", ""): LowRank(down, tensors[key.replace("_A", "_B")])
        for key, down in tensors.items()
        if ".lora_A." in key
    }
    request = Request("a blue star at night", 128, 96, steps=4, guidance=0.0)
    with merged(diffusers.pipe.transformer, [(updates, 1.0)]):
        [theirs] = diffusers.pictures(request)
    reply = server.generate(replace(request, lora=NEON))
    assert matches(reply.pictures[0].pixels(), theirs)
    assert reply.warnings == ()


def test_training_is_repeatable_and_gives_the_shipped_tensors_names_and_shapes():
    first, second = (train_adapter(Checkpoint.load(CHECKPOINT), steps=1, seed=0) for _ in range(2))
    assert {key: tensor.shape for key, tensor in first.items()} == {
        key: tensor.shape for key, tensor in load_file(ADAPTER).items()
    }
    assert all(torch.equal(tensor, second[key]) and tensor.any() for key, tensor in first.items())
