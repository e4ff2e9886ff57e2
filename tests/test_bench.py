"""The benchmark runs from end to end on the CPU, and its arithmetic is right."""

import json
import re
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from bench import chart, peer
from bench.__main__ import peer_configs
from bench.cases import Case, Requests
from bench.models import parse_with_model
from bench.omni import Kernel, Measurement, Timing, time_runs
from bench.peer import PROMPT, Int8Linear
from bench.scaling import Row, link_table, planned_speed_up, ranks, scaling_table
from bench.tables import STAGES, kernel_table, peer_table
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.launcher import ROOT, Launcher
from tests.reference.tokenizer import build_tokenizer


def cells(table):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def run_module(module, *flags):
    command = [sys.executable, "-m", module, "--device", "cpu", *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)


def test_the_benchmark_runs_on_the_cpu(speck_folder, tmp_path):
    path = tmp_path / "results.json"
    run = run_module("bench", "--model", speck_folder, "--cases", "64:2", "32:1x3", "--json", path)
    assert run.returncode == 0, run.stderr

    results = json.loads(path.read_text())
    ours = results["omni"][""]
    assert 0 < ours["ready_seconds"] < ours["first_image_seconds"]
    assert list(ours["cases"]) == ["64:2", "32:1x3"]
    for case, timing in ours["cases"].items():
        assert len(timing["runs"]) == 5
        assert timing["seconds"] == statistics.median(timing["runs"])
        assert set(timing["stage_seconds"]) == set(STAGES)
        assert 0 < timing["stage_seconds"]["denoise"] < timing["seconds"]
        assert timing["peak_gib"] > 0.01
        assert f"| {case} " in run.stdout
    assert {name: len(pair) for name, pair in ours["novelties"].items()} == {"prompt length, 64:2": 2, "size, 48:2": 2}
    assert results["kernels"] == {"": {"64:2": [], "32:1": []}}
    assert "peer" not in results


def test_a_variant_gets_a_launch_with_its_own_flags(checkpoint_for, tmp_path):
    path, folder = tmp_path / "results.json", checkpoint_for(Recipe("qwen-image", tiny=True))
    flags = ["--variants", "eager", "compiled", "fp8", "--flags-for", "fp8=--usp 2", "--no-profile", "--json", path]
    run = run_module("bench", "--model", folder, "--cases", "16:1", *flags, "--", "--scheduler", "fifo")
    assert run.returncode == 0, run.stderr
    launches = json.loads(path.read_text())["omni"]
    assert list(launches) == ["--scheduler fifo", "--scheduler fifo --usp 2"]
    assert [len(launch["cases"]["16:1"]["runs"]) for launch in launches.values()] == [2, 2]


def test_img2img_is_timed_against_text_to_image(speck_folder, tmp_path):
    path, cases = tmp_path / "results.json", ["32:2", "32:2+img2img"]
    run = run_module("bench", "--model", speck_folder, "--cases", *cases, "--runs", "1", "--no-profile", "--json", path)
    assert run.returncode == 0, run.stderr
    plain, edit = (json.loads(path.read_text())["omni"][""]["cases"][case]["seconds"] for case in cases)
    [row] = cells(run.stdout.split("\n\n")[-2])
    assert row[:3] == ["32:2+img2img", "32:2", f"{(edit - plain) * 1e3:.1f}"]


@pytest.mark.parametrize("delays", [(0.05, 0), (0, 0.05)])
def test_of_two_turns_the_slower_is_kept(delays):
    turns = cycle(delays)

    def fetch(_):
        time.sleep(delay := next(turns))
        return SimpleNamespace(stage_seconds={"encode": delay, "denoise": 0, "decode": 0})

    runs = time_runs(SimpleNamespace(fetch=fetch), Case.parse("32:1"), Requests(), 3, turns=2)
    assert (len(runs.seconds), runs.stage_seconds["encode"]) == (3, 0.05)


def test_an_edit_is_timed_on_several_ranks_with_dummy_weights(edit_folder):
    case = ["--case", "32:40+2ref", "--cfg-parallel-size 2", "--timed-steps", "1", "--runs", "1"]
    run = run_module("bench.scaling", "--model", edit_folder, *case, "--", "--load-format", "dummy")
    assert run.returncode == 0, run.stderr
    rows = cells(run.stdout.split("\n\n")[1])
    assert [row[:2] for row in rows] == [["32:40+2ref", "one GPU"], ["32:40+2ref", "--cfg-parallel-size 2"]]


@pytest.mark.parametrize(
    ("model", "steps", "passes"), [("flux2-klein-4b", 4, 1), ("flux2-klein-base-4b", 50, 2), ("flux1-dev", 28, 1)]
)
def test_a_flux_folder_gets_its_models_case_and_the_peer_makes_as_many_passes(
    checkpoint_for, monkeypatch, model, steps, passes
):
    folder = checkpoint_for(Recipe(model, tiny=True))
    monkeypatch.setattr("sys.argv", ["bench", "--model", str(folder)])
    assert parse_with_model(ArgumentParser())[1].cases == [Case(1024, steps)]

    pipe, calls = peer.random_pipeline(peer_configs(folder), "cpu", torch.float32), []
    peer.quantize(pipe.transformer, "int8")
    rounded = {name for name, layer in pipe.transformer.named_modules() if isinstance(layer, Int8Linear)}
    assert {name.partition(".")[0] for name in rounded} == {"transformer_blocks", "single_transformer_blocks"}
    assert [name for name in rounded if re.search("norm|context|add", name)] == []
    pipe.transformer.register_forward_hook(lambda *_: calls.append(None))
    peer.generate(pipe, "32:2")
    assert len(calls) == 2 * passes


def test_scaling_measures_real_ranks_and_continues_after_a_layout_fails(checkpoint_for):
    folder = checkpoint_for(Recipe("qwen-image", tiny=True))
    run = run_module("bench.scaling", "--model", folder, "--case", "32:50", "-tp 9", "--usp 2", "--timed-steps", "2")
    assert run.returncode == 1
    assert "-tp 9 failed" in run.stderr
    one, two = cells(run.stdout.split("\n\n")[1])
    assert [one[:3], two[:3]] == [["32:50", "one GPU", "1"], ["32:50", "--usp 2", "2"]]
    assert [one[-1], two[-1]] == ["measured, scaled from 2 steps", "measured, scaled from 4 steps"]
    # The seconds are printed to three places, and their ratio to two.
    alone, spread, ratio = float(one[3]), float(two[3]), float(two[4].removesuffix("x"))
    assert (alone - 5e-4) / (spread + 5e-4) - 5e-3 <= ratio <= (alone + 5e-4) / (spread - 5e-4) + 5e-3


def test_a_projection_is_labelled_and_gains_nothing_from_its_blank_picture():
    alone = Row("2048:9", "", 1, None, 9, encode=0.1, denoise=7.0, decode=0.5, outside=0.4)
    projected = Row("2048:9", "--usp 8", 8, 300, 9, encode=0.1, denoise=1.4, decode=0.1, outside=0.05)
    rows = cells(scaling_table([alone, projected]))
    assert [(*row[3:5], row[-1]) for row in rows] == [
        ("8.000", "1.00x", "measured"),
        ("2.000", "4.00x", "projected at 300 GB/s"),
    ]
    slower = replace(projected, link_speed=25, denoise=3.4, planned=1.9)
    assert cells(link_table([alone, replace(projected, planned=4.4), slower])) == [
        ["2048:9", "--usp 8", "8", "4.00x (plan 4.40x, +10%)", "2.00x (plan 1.90x, -5%)"]
    ]


def test_the_planned_speed_up_falls_with_the_link_speed(tmp_path):
    write_checkpoint(tmp_path, Recipe("z-image-turbo"), device=None)
    launcher = Launcher(tmp_path, flags=["--load-format", "dummy"])
    quick, slow = (planned_speed_up(launcher, Case(1024, 9), "--usp 2", speed) for speed in (300, 1))
    assert slow < 1 < quick < 2


def test_a_layouts_degrees_multiply():
    assert ranks("--usp 2 --ring_degree=3 -tp 2 --cfg-parallel-size 2 --vae-patch-parallel-size 4") == 24


def test_prompts_are_new_each_time_and_as_long_as_the_peers():
    requests, tokenizer = Requests(), build_tokenizer()
    prompts = {requests.one(Case(512, 9)).prompt for _ in range(3000)}
    assert len(prompts) == 3000
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {len(PROMPT.split())}


def test_pictures_are_new_each_time_and_img2img_runs_every_step():
    requests = Requests()
    edits = [requests.one(Case.parse(text)) for text in ("32:9+2ref", "32:9+2ref", "32:9x8+img2img")]
    assert len({image for edit in edits for image in edit.images}) == 5
    assert [edit.strength for edit in edits] == [None, None, 1]


@pytest.mark.parametrize("text", ["512", "512:0", "512:9x", "512x9", "512:9+0ref", "512:9+1ref+img2img"])
def test_a_malformed_case_is_refused(text):
    with pytest.raises(ValueError, match=re.escape(text)):
        Case.parse(text)


def test_the_ratio_is_our_time_over_the_peers():
    ours = Measurement("GPU", "driver", 1.0, 2.0, {"1024:9": Timing(0.9, [0.9], 0.9, 1.0, {}, 20.0)})
    quicker = Measurement("GPU", "driver", 1.0, 2.0, {"1024:9": Timing(0.6, [0.6], 0.6, 1.0, {}, 20.0)}, "--quick")
    table = peer_table({"compiled": ours, "fp8": quicker}, {"compiled": {"1024:9": 1.2}, "fp8": {"1024:9": 1.0}})
    assert cells(table) == [
        ["1024:9", "compiled", "1.200", "Omni", "0.900", "0.750"],
        ["1024:9", "fp8", "1.000", "Omni --quick", "0.600", "0.600"],
    ]


@torch.no_grad()
def test_the_peers_int8_layer_is_near_the_layer_that_it_replaces():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 48), torch.randn(2, 20, 64)
    assert 0 < (Int8Linear(layer)(x) - layer(x)).norm() / layer(x).norm() < 0.01


def test_kernels_get_a_share_and_a_rate():
    table = kernel_table("1024:9", [Kernel("gemm", 4, 0.75, 450e12), Kernel("norm", 2, 0.25, 0.0)])
    assert cells(table) == [
        ["gemm", "4", "750.00", "75.0%", "600"],
        ["norm", "2", "250.00", "25.0%", ""],
        ["all", "6", "1000.00", "100.0%", "450"],
    ]


def test_the_manuals_ratios_and_chart_follow_its_times(tmp_path):
    rows = chart.read_rows(chart.PAGE)
    assert rows
    assert [row.ratio for row in rows] == [f"{float(row.omni) / float(row.peer):.2f}" for row in rows]
    chart.draw(rows, tmp_path / "chart.svg")
    drawn, kept = (re.findall(r">([^<]+)</text>", path.read_text()) for path in (tmp_path / "chart.svg", chart.CHART))
    assert f"{rows[0].omni} s" in drawn
    assert drawn == kept, "run `python -m bench.chart`"
