"""The built-in demo, served as a newcomer gets it, follows its prompts and is an ordinary checkpoint."""

from functools import partial

import pytest

from demo.evaluate import CASES, REQUIRED, draw_on_server, evaluate
from tests.reference.client import Request
from tests.reference.launcher import ROOT, Launcher
from tests.reference.matching import pixel_checks
from tests.reference.pipeline import Reference

CHECKPOINT = ROOT / "demo" / "checkpoint"


@pytest.fixture(scope="module")
def server():
    with Launcher("demo").serve() as client:
        yield client


@pytest.fixture(scope="module")
def diffusers():
    return Reference(CHECKPOINT)


def test_the_checkpoint_is_at_most_12_mb():
    assert 0 < sum(path.stat().st_size for path in CHECKPOINT.rglob("*") if path.is_file()) <= 12_000_000


def test_held_out_prompts_have_the_named_colour_in_the_named_place(server):
    results = evaluate(partial(draw_on_server, f"http://127.0.0.1:{server.port}", None))
    missed = [result.case.prompt for result in results if not result.found]
    assert len(results) == 50
    assert len(results) - len(missed) >= REQUIRED, missed


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(Request(CASES[0].prompt, 256, 256, steps=8, guidance=0.0), id="default size"),
        pytest.param(Request(CASES[1].prompt, 512, 512, steps=2, guidance=0.0), id="512x512"),
        pytest.param(Request("左边一个红色的圆 🦀 naïve", 112, 80, steps=4, guidance=2.0), id="any prompt, guided"),
    ],
)
def test_pictures_match_diffusers(server, diffusers, settings):
    [ours] = server.generate(settings).pictures
    [theirs] = diffusers.pictures(settings)
    assert [check for check in pixel_checks(ours.pixels(), theirs) if not check.passed] == []
