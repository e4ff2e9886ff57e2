"""The adapters' benchmark and comparison run from end to end on the CPU."""

import json
import re
import sys

import pytest

from bench import adapters
from tests.reference.compare import ADAPTER_EFFECT, main


def test_the_benchmark_times_every_kind_of_request(speck_folder, tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    flags = ["--model", speck_folder, "--device", "cpu", "--cases", "32:2", "16:1x3", "--lokr", "--runs", "2"]
    monkeypatch.setattr(sys, "argv", ["bench.adapters", *map(str, flags), "--json", str(path)])
    adapters.main()
    [launch] = json.loads(path.read_text())
    assert len(launch["first_uses"]) == 3
    assert {case: {name: len(runs) for name, runs in rivals.items()} for case, rivals in launch["runs"].items()} == {
        "32:2": {"none": 2, "one": 2, "one LoKr": 2},
        "16:1x3": {"none": 2, "one": 2, "3 different": 2},
    }


def test_the_benchmark_fails_if_its_adapters_do_not_all_stay_loaded(speck_folder, monkeypatch):
    flags = ["--model", str(speck_folder), "--device", "cpu", "--cases", "16:1x3", "--runs", "1"]
    monkeypatch.setattr(sys, "argv", ["bench.adapters", *flags, "--", "--lora-cache-size", "0.0002"])
    with pytest.raises(SystemExit, match="evicted"):
        adapters.main()


def test_the_report_divides_medians_and_subtracts_second_uses():
    runs = {"1024:9": {"none": [1.0, 2.0, 9.0], "one": [2.5, 0.1, 3.0]}}
    text = adapters.report(adapters.Launch("", "a GPU", 1.0, [(0.75, 0.5), (0.5, 0.375)], runs, []))
    assert re.search(r"one \| +2\.500 \| 0\.100-3\.000 \| +1\.250 \|", text)
    assert text.endswith(": 0.250, 0.125\n")


def test_the_comparison_matches_with_an_adapter_and_not_with_it_turned_down(turbo_folder, tmp_path):
    path = tmp_path / "report.json"
    words = [str(turbo_folder), "--size", "32x32", "--steps", "2", "--adapter", "--cache", str(tmp_path / "cache")]
    assert main([*words, "--json", str(path)]) == 0
    figures = {check["name"]: check["value"] for check in json.loads(path.read_text())["checks"]}
    assert figures[ADAPTER_EFFECT] > 0.05
    assert main([*words, "--json", str(path), "--", "--lora-scale", "0.9"]) == 1
    missed = [check["name"] for check in json.loads(path.read_text())["checks"] if not check["passed"]]
    assert "mean pixel difference" in missed
