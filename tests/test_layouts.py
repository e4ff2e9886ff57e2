"""Every layout, as real processes, draws what diffusers draws.

With OMNI_TEST_DEVICE=cuda the ranks share one GPU and talk over NCCL, and the bf16 rule applies.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.batching import generate_in_one_batch
from tests.process import DEVICE, DEVICE_FLAGS, draw, launch
from tests.reference.checkpoint import Recipe
from tests.reference.client import Request
from tests.reference.launcher import Launcher
from tests.reference.matching import bf16_check, pixel_checks, relative_error
from tests.reference.pipeline import Reference

MODELS = ["z-image-turbo"]

PLAIN = Request(steps=2, guidance=0.0)
GUIDED = replace(PLAIN, guidance=3.0, negative_prompt="blurry")
REQUESTS = (
    replace(PLAIN, width=80, height=80),  # 25 tokens and 10 latent rows, which few degrees divide
    replace(GUIDED, width=48, height=112, seed=1),
    replace(PLAIN, width=16, height=16, seed=2),  # fewer tokens than ranks
    replace(GUIDED, width=96, height=16, seed=3, cfg_normalization=True),  # fewer latent rows than ranks
)

SINGLE_MODE = [f"{mode} {degree}" for mode in ("--usp", "--ring", "-tp") for degree in (2, 3, 4)]
SINGLE_MODE += ["--cfg-parallel-size 2", "-dp 2", "-dp 3", "-dp 4"]
MIXED = [
    "--usp 2 --ring 2",
    "--usp 3 --vae-patch-parallel-size 1",
    "--ring 2 -tp 2 --vae-patch-parallel-size 3",
    "--cfg-parallel-size 2 --usp 3",
    "--usp 8",
    "--usp 2 --ring 2 -tp 2",
    "--num-gpus 8 --cfg-parallel-size 2 -tp 2",
    "--num-gpus 3",
    "--usp 4 --chunk-tokens 2",
    "--usp 2 --ring 2 --chunk-tokens 3",
    "-tp 3 --chunk-tokens 8",
]
TILED = ["--vae-use-tiling", "--vae-use-tiling --usp 3"]


@pytest.fixture(scope="module")
def expected(checkpoint_for):
    """A function that gives diffusers' pictures of `REQUESTS`."""

    @cache
    def pictures(model, *, tiled, bf16=False):
        reference = Reference(checkpoint_for(Recipe(model, tiny=True)))
        if tiled:
            reference.pipe.vae.enable_tiling()
        if bf16:
            reference.convert_to_bf16()
        return [picture for request in REQUESTS for picture in reference.pictures(request)]

    return pictures


def joined(pictures):
    return np.concatenate([picture.ravel() for picture in pictures])


@pytest.mark.parametrize("layout", SINGLE_MODE + MIXED + TILED)
@pytest.mark.parametrize("model", MODELS)
def test_a_layout_matches_diffusers(checkpoint_for, expected, model, layout):
    launcher = Launcher(checkpoint_for(Recipe(model, tiny=True)), DEVICE, DEVICE_FLAGS)
    with launcher.serve(*layout.split()) as server:
        # The first request alone, and then all the requests in one batch.
        replies = [server.generate(REQUESTS[0]), *generate_in_one_batch(server, REQUESTS)]
    ours = [reply.pictures[0].pixels() for reply in replies]

    def in_order(**options):
        pictures = expected(model, tiled=layout in TILED, **options)
        return [pictures[0], *pictures]

    if DEVICE == "cpu":
        checks = [check for pair in zip(ours, in_order(), strict=True) for check in pixel_checks(*pair)]
    else:
        # The error is taken over all the pictures together, since one small picture's error is mostly chance.
        errors = (relative_error(joined(pictures), joined(in_order())) for pictures in (ours, in_order(bf16=True)))
        checks = [bf16_check("pictures", *errors)]
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize("model", MODELS)
def test_tiling_changes_the_reference(expected, model):
    whole, tiled = (expected(model, tiled=tiled)[0] for tiled in (False, True))
    assert not all(check.passed for check in pixel_checks(tiled, whole))


def test_the_demo_is_served_by_four_processes():
    with launch("--usp", 2, "--ring", 2, OMNI_DEVICE="auto", CUDA_VISIBLE_DEVICES="") as server:
        assert draw(server.port).status == 200
        assert sorted(server.workers()) == [(0, 0), (0, 1), (0, 2), (0, 3)]


def test_spare_gpus_become_replicas(turbo_folder):
    with launch(turbo_folder, "--num-gpus", 4, "--ring", 2, "--chunk-tokens", 8) as server:
        server.await_health()
        server.rank(1, replica=1)
        assert "layout -dp 2 --ring 2: 4 ranks" in server.stderr
        assert "--chunk-tokens has no effect on -dp 2 --ring 2" in server.stderr


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ("-tp 10", "-tp 5"),
        ("--cfg-parallel-size 4", "`--cfg-parallel-size 2 "),
        ("--usp 2 --vae-patch-parallel-size 3", "`--usp 2`"),
        ("--usp 2 --num-gpus 3", "--num-gpus 2"),
        ("--num-gpus 2 --vae-patch-parallel-size 4", "--vae-patch-parallel-size 4 is more than the 2 ranks"),
        ("--num-gpus 4 -dp 2 --vae-patch-parallel-size 3", "the nearest layouts that work are `-dp 2 --usp 2`"),
        ("--num-gpus 4 -dp 3", "-dp 3 does not divide --num-gpus 4"),
        ("--usp 1024 --ring 16", "the most is 1024"),
        ("--use-hsdp --hsdp-replicate-size 2 -dp 3", "remove one of them"),
        ("--usp 2 --emulate-links", "--device cuda"),
    ],
)
def test_an_impossible_layout_is_refused_with_a_possible_one(turbo_folder, layout, named):
    with launch(turbo_folder, *layout.split()) as process:
        assert named in process.error()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_more_ranks_than_gpus_are_refused(turbo_folder):
    with launch(turbo_folder, "--usp", 2, OMNI_DEVICE=DEVICE, CUDA_VISIBLE_DEVICES=0) as process:
        assert "--share-gpu" in process.error()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_emulated_links_need_one_process(turbo_folder):
    with launch(turbo_folder, "--usp", 2, "--ring", 2, "--emulate-links", OMNI_DEVICE=DEVICE) as server:
        assert draw(server.port).status == 200
        assert list(server.workers()) == [(0, 0)]
