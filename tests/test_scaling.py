"""`bench --scaling`, on CPU ranks."""

import json
import os
import re
import signal
from contextlib import suppress

import psutil
import pytest

from tests.process import eventually, is_gone, launch
from tests.reference.photos import photo

QUICK = ["--size", "32x32", "--steps", 2, "--runs", 1]
LINKS = ["--link-speed", 25]
"""Given this, the links are not measured."""
TWO_RANKS = {"-dp 2", "--usp 2", "--ring 2", "-tp 2", "--cfg-parallel-size 2"}
SAME = {"identical", "matches"}


def scaling(model, report, *flags, links=LINKS):
    return launch("bench", model, *QUICK, *links, "--scaling", "--output-file", report, *flags)


def outcomes(report):
    return {row["layout"]: row["outcome"] for row in json.loads(report.read_text())["layouts"]}


def rows(table):
    """Split the lines of a table, which follows the first empty line, into cells."""
    return [re.split("  +", line) for line in table.split("\n\n")[1].splitlines()[1:]]


@pytest.fixture(scope="module")
def model(original_for):
    return original_for("z-image-turbo").folder


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


def test_every_row_of_plan_is_checked_and_timed(model, report):
    guided = ["--default-sampling-params", '{"guidance_scale": 3}']
    with launch("plan", model, "--num-gpus", 2, "--size", "32x32", *LINKS, *guided) as plan:
        plan.succeeds()
        planned = [row[0] for row in rows(plan.stdout)]
    with scaling(model, report, "--num-gpus", 2, *guided) as process:
        process.succeeds()
        table, log = rows(process.stdout), process.stderr
    alone, *layouts = json.loads(report.read_text())["layouts"]
    assert alone["outcome"] == "reference"
    assert not json.loads(report.read_text())["interrupted"]
    assert set(planned) >= TWO_RANKS
    assert sorted(row["layout"] for row in layouts) == sorted(planned)
    for row, cells in zip(layouts, table[1:], strict=True):
        assert row["outcome"] in SAME
        assert f"layout {row['layout']}: 2 ranks" in log
        speed_ups = [f"{alone[key] / row[key]:.2f}" for key in ("seconds", "predicted_seconds")]
        times = [f"{row[key]:.3f}" for key in ("seconds", "predicted_seconds")]
        rates = [f"{row[key]:.1f}" for key in ("images_per_minute", "predicted_images_per_minute")]
        assert cells[:7] == [row["layout"], *times, *speed_ups, *rates]


def test_the_links_are_measured_once_for_the_predictions(model, report):
    with scaling(model, report, "--usp", 2, links=[]) as process:
        process.succeeds()
        log = process.stderr
    for name in ("link_speed", "link_latency", "matrix_rate"):
        [figure] = re.findall(rf"measured .*--{name.replace('_', '-')} ([\d.]+)", log)
        assert json.loads(report.read_text())[name] == pytest.approx(float(figure), rel=0.01)


def test_the_jobs_and_their_predictions_follow_a_servers_flags(model, report):
    def flags(scale):
        defaults = json.dumps({"guidance_scale": scale, "num_inference_steps": 2})
        return ["--usp", 2, "--matrix-rate", 0.0001, "--default-sampling-params", defaults]

    def planned(scale):
        with launch("plan", model, "--size", "32x32", *LINKS, *flags(scale)) as plan:
            plan.succeeds()
            return {layout: seconds for layout, _, seconds, *_ in rows(plan.stdout)}["--usp 2"]

    with scaling(model, report, *flags(3), "--cache-backend", "cache_dit") as process:
        process.succeeds()
    written = json.loads(report.read_text())
    assert f"{written['layouts'][1]['predicted_seconds']:.3f}" == planned(3) != planned(0)
    assert written["min_psnr"] != 60  # which is the limit without a step cache


def test_another_picture_is_reported(model, report):
    # With 8 bits, tensor parallelism rounds differently. That passes by default, and not by the rule for f32.
    flags = ["-q", "fp8", "-tp", 2]
    with scaling(model, report, *flags) as process:
        process.succeeds()
    assert outcomes(report) == {"one rank": "reference", "-tp 2": "matches"}
    with scaling(model, report, *flags, "--min-psnr", 60) as process:
        assert "1 of 1 layouts" in process.error()
        assert "DIFFER" in process.stdout
    assert outcomes(report) == {"one rank": "reference", "-tp 2": "differs"}


def test_a_layout_that_fails_costs_only_its_row(model, report):
    with scaling(model, report, "--num-gpus", 2, "--runs", 5) as process:

        def kill_until_a_layout_fails():
            workers = process.workers()
            if len(workers) > 1 and " failed: " not in process.stderr:
                with suppress(psutil.NoSuchProcess):
                    next(iter(workers.values())).kill()
                    eventually(lambda: all(map(is_gone, workers.values())))
            return " failed: " in process.stderr

        eventually(kill_until_a_layout_fails)
        assert "failed or drew another picture" in process.error()
        table = process.stdout
    _, *layouts = outcomes(report).items()
    failed = [layout for layout, outcome in layouts if outcome not in SAME]
    assert 0 < len(failed) < len(layouts)
    assert all(f"{layout} failed: " in table for layout in failed)
    assert set(dict(layouts)) >= TWO_RANKS


def test_ctrl_c_leaves_the_rows_so_far_and_no_process(model, report):
    with scaling(model, report, "--num-gpus", 4, "--runs", 5) as process:
        workers = eventually(lambda: len(found := process.workers()) > 1 and found)
        os.killpg(process.popen.pid, signal.SIGINT)
        assert "interrupted" in process.error()
        assert all(is_gone(worker) for worker in workers.values())
        assert rows(process.stdout)[0][0] == "one rank"
    assert outcomes(report)["one rank"] == "reference"
    assert json.loads(report.read_text())["interrupted"]


def test_an_editing_model_is_checked_on_its_image(edit_folder, report, tmp_path):
    (tmp_path / "in.png").write_bytes(photo(48, 32))
    with scaling(edit_folder, report, "--ring", 2) as process:
        assert "--image" in process.error()
    assert not report.exists()
    with scaling(edit_folder, report, "--ring", 2, "--steps", 1, "--image", tmp_path / "in.png") as process:
        process.succeeds()
    assert outcomes(report)["--ring 2"] in SAME


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--num-gpus 2"),
        ("--usp 2 --emulate-links", "--emulate-links"),
        ("--usp 2 --num-gpus 3", "--num-gpus 2"),
        ("--usp 2 --steps 0", "--num-inference-steps"),
        ("--usp 2 --output-file /missing/report.json", "--output-file"),
        ("--usp 2 --num-prompts 2", "`omni-launch bench --scaling --help`"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(model, report, flags, named):
    report.write_text("an earlier report")
    with scaling(model, report, *flags.split()) as process:
        assert named in process.error()
        assert "ready in" not in process.stderr
    assert report.read_text() == "an earlier report"
