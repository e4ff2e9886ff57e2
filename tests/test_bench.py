"""The benchmark runs from end to end on the CPU, and its arithmetic is right."""

import json
import statistics
import subprocess
import sys

import pytest

from bench.cases import Case, Requests
from bench.omni import Kernel, Measurement, Timing
from bench.peer import PROMPT
from bench.tables import STAGES, kernel_table, peer_table
from tests.reference.launcher import ROOT
from tests.reference.tokenizer import build_tokenizer


def cells(table):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def test_the_benchmark_runs_on_the_cpu(turbo_folder, tmp_path):
    path = tmp_path / "results.json"
    flags = ["--model", turbo_folder, "--device", "cpu", "--cases", "64:2", "32:1x3", "--json", path]
    command = [sys.executable, "-m", "bench", *flags]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)
    assert run.returncode == 0, run.stderr

    results = json.loads(path.read_text())
    ours = results["omni"]
    assert 0 < ours["ready_seconds"] < ours["first_image_seconds"]
    assert list(ours["cases"]) == ["64:2", "32:1x3"]
    for case, timing in ours["cases"].items():
        assert len(timing["runs"]) == 5
        assert timing["seconds"] == statistics.median(timing["runs"])
        assert set(timing["stage_seconds"]) == set(STAGES)
        assert 0 < timing["stage_seconds"]["denoise"] < timing["seconds"]
        assert timing["peak_gib"] > 0.01
        assert f"| {case} " in run.stdout
    assert results["kernels"] == {"64:2": [], "32:1": []}
    assert "peer" not in results


def test_prompts_are_new_each_time_and_as_long_as_the_peers():
    requests, tokenizer = Requests(), build_tokenizer()
    prompts = {requests.one(Case(512, 9)).prompt for _ in range(3000)}
    assert len(prompts) == 3000
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {len(PROMPT.split())}


@pytest.mark.parametrize("text", ["512", "512:0", "512:9x", "512x9"])
def test_a_malformed_case_is_refused(text):
    with pytest.raises(ValueError, match=text):
        Case.parse(text)


def test_the_ratio_is_our_time_over_the_peers():
    ours = Measurement("GPU", "driver", 1.0, 2.0, {"1024:9": Timing(0.9, [0.9], 1.0, {}, 20.0)})
    table = peer_table(ours, {"compiled": {"1024:9": 1.2}})
    assert cells(table) == [["1024:9", "compiled", "1.200", "0.900", "0.750"]]


def test_kernels_get_a_share_and_a_rate():
    table = kernel_table("1024:9", [Kernel("gemm", 4, 0.75, 450e12), Kernel("norm", 2, 0.25, 0.0)])
    assert cells(table) == [
        ["gemm", "4", "750.00", "75.0%", "600"],
        ["norm", "2", "250.00", "25.0%", ""],
        ["all", "6", "1000.00", "100.0%", "450"],
    ]
