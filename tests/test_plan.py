"""`plan`'s memory at the published models' real sizes, and the remedies that it and the loader suggest."""

import re
from functools import cache

import pytest

from tests.process import launch
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.published import MODELS


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """A function from a model and flags to what `plan` prints, with no GPU in sight."""

    @cache
    def configs(model):
        folder = tmp_path_factory.mktemp(model)
        write_checkpoint(folder, Recipe(model), device=None)
        return folder

    def run(model, flags):
        with launch("plan", configs(model), *flags.split(), CUDA_VISIBLE_DEVICES="") as process:
            process.succeeds()
            return process.stdout

    return run


@pytest.mark.parametrize(
    ("model", "flags", "measured"),
    [
        ("z-image-turbo", "", 20.4),
        ("z-image-turbo", "-q fp8", 15.1),
        ("qwen-image", "", 52.2),
        ("qwen-image", "-q fp8", 45.9),
    ],
)
def test_the_memory_is_within_five_percent_above_the_drivers_figure(plan, model, flags, measured):
    """The figures are those of docs/performance.md. test_gpu_memory.py measures them again."""
    predicted = float(re.search(r"^one rank +([\d.]+)", plan(model, flags), re.MULTILINE)[1])
    assert measured <= predicted <= 1.05 * measured


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("qwen-image", "--gpu-memory 40", ["--offload auto", "--num-gpus 2 -tp 2"]),
        ("z-image-turbo", "--gpu-memory 16", ["--quantization fp8", "--num-gpus 2 -tp 2"]),
        ("z-image-turbo", "--gpu-memory 14.5 -q fp8", ["--quantize-text", "--num-gpus 2 -tp 2"]),
        ("z-image-turbo", "--gpu-memory 8 --num-gpus 2", ["--num-gpus 4 -tp 4"]),
        ("z-image-turbo", "--gpu-memory 38 --size 4096x4096", ["--vae-use-tiling", "--size"]),
    ],
)
def test_every_remedy_makes_the_model_fit(plan, model, flags, expected):
    flags += " --offload none"
    remedies = re.findall(r"`(.+?)`", re.search(r"No layout fits: try .*", plan(model, flags))[0])
    assert all(any(remedy.startswith(start) for remedy in remedies) for start in expected), remedies
    for remedy in remedies:
        assert "Best is" in plan(model, f"{flags} {remedy}"), remedy


@pytest.mark.parametrize(
    ("model", "flags", "cap"),
    [
        ("qwen-image", "", 23),
        ("qwen-image", "-q fp8", 15),
        ("qwen-image-edit-2511", "", 23),
        ("z-image-turbo", "-q fp8", 7.5),
    ],
)
def test_a_small_gpu_streams_no_more_than_it_must(plan, model, flags, cap):
    def row(more):
        return re.search(r"^one rank +([\d.]+) +([\d.]+) +\d+(.*)", plan(model, f"{flags} {more}"), re.MULTILINE)

    resident, capped, quicker = row(""), row(f"--gpu-memory {cap}"), row(f"--gpu-memory {cap} --host-link-speed 50")
    assert 0.9 * cap < float(capped[1]) <= cap
    assert float(resident[2]) < float(quicker[2]) < float(capped[2])
    streamed = float(re.fullmatch(r"  streams ([\d.]+) GiB", capped[3])[1])
    assert 0 < streamed - (float(resident[1]) - float(capped[1])) < 1  # the buffer that the weights pass through


@pytest.mark.parametrize("model", MODELS)
def test_no_weight_is_counted_as_streamed_twice(plan, model):
    resident = re.search(r"^one rank +([\d.]+)", plan(model, "--gpu-memory 200"), re.MULTILINE)
    least = re.search(r"^one rank +([\d.]+) .*does not fit", plan(model, "--gpu-memory 0.5"), re.MULTILINE)
    assert 1 < float(least[1]) < float(resident[1])


def test_a_pass_has_room_for_what_the_text_stream_keeps_from_being_reused(plan):
    """In FP8, a block holds 9.5 matrices of the image's tokens with the text beside it, and otherwise 7.5."""

    def gib(side):
        flags = f"-q fp8 --vae-use-tiling --gpu-memory 200 --size {side}x{side}"
        return float(re.search(r"^--vae-use-tiling +([\d.]+)", plan("qwen-image", flags), re.MULTILINE)[1])

    matrix = 2 * (256**2 - 128**2) * 3072 * 2 / 2**30
    assert (gib(4096) - gib(2048)) / matrix > 1.25 * 9.5


def test_exempt_layers_cost_their_memory_and_time(plan):
    def row(flags):
        return [float(figure) for figure in plan("z-image-turbo", flags).splitlines()[3].split()[2:4]]

    bf16, fp8, half = row(""), row("-q fp8"), row("-q fp8 --quantization-exempt *.feed_forward")
    assert all(low < middle < high for low, middle, high in zip(fp8, half, bf16, strict=True))
    assert row("-q fp8 --quantization-exempt *") == bf16


def test_batch_invariance_leaves_out_adaptive_layouts_unless_they_are_asked_for(plan):
    flags = ["", "--batch-invariant", "--batch-invariant --adaptive", "--adaptive=false"]
    listed = ["--adaptive" in plan("z-image-turbo", f"--num-gpus 4 {more}") for more in flags]
    assert listed == [True, False, True, False]


@pytest.mark.parametrize(("gib", "has_the_rate_of"), [(80, "-dp 4"), (24, "--usp 4")])
def test_an_adaptive_layout_gains_images_only_if_one_rank_can_draw_them(plan, gib, has_the_rate_of):
    printed = plan("z-image-turbo", f"--num-gpus 4 --size 2048x2048 --gpu-memory {gib} --offload none")
    rows = {layout: cells for layout, *cells in (re.split("  +", line) for line in printed.splitlines())}
    _, _, rate, *notes = rows["--usp 4 --adaptive"]
    assert rows["-dp 4"][2] != rows["--usp 4"][2]
    assert rate == rows[has_the_rate_of][2]
    assert notes == ([] if gib == 80 else ["too large to run solo"])
    assert ("the most images a second" in printed) == (gib == 80)


def test_the_plan_is_for_the_servers_default_request(plan):
    def with_defaults(defaults):
        return plan("qwen-image", f"--num-gpus 2 --default-sampling-params {defaults}")

    assert "Best is --cfg-parallel-size 2" in with_defaults("{}")
    lightning = with_defaults('{"lora":"lightning","num_inference_steps":4,"true_cfg_scale":1}')
    assert "Best is --usp 2" in lightning
    assert "0 of 4 steps have guidance" in lightning
    assert with_defaults('{"size":"2048x2048"}') == plan("qwen-image", "--num-gpus 2 --size 2048x2048")


@pytest.mark.parametrize(("truncation", "guided", "best"), [(0, 1, "--usp 2"), (1, 8, "--cfg-parallel-size 2")])
def test_only_the_steps_before_a_truncation_count_as_guided(plan, truncation, guided, best):
    defaults = f'{{"steps":8,"guidance_scale":4,"cfg_truncation":{truncation}}}'
    printed = plan("z-image-turbo", f"--num-gpus 2 --default-sampling-params {defaults}")
    assert f"Best is {best}" in printed
    assert f"{guided} of 8 steps have guidance" in printed


def test_a_reserved_size_costs_memory_and_leaves_the_usual_images_solo(plan):
    def row(more):
        printed = plan("z-image-turbo", f"--num-gpus 4 --gpu-memory 24 {more}")
        return re.search(r"^-dp 2 --usp 2 --adaptive +([\d.]+)(.*)", printed, re.MULTILINE).groups()

    (usual_gib, usual_times), (gib, times) = row(""), row("--reserve-size 2048x2048")
    assert float(gib) > float(usual_gib)
    assert times == usual_times


def test_defaults_that_do_not_suit_the_model_leave_its_own(turbo_folder):
    with launch("plan", turbo_folder, "--default-sampling-params", '{"size": "99999x16"}') as process:
        process.succeeds()
        assert "at 64x64" in process.stdout
        assert "ignoring --default-sampling-params: `size`" in process.stderr


def test_a_networks_speed_on_one_host_is_said_to_be_unused(plan):
    printed = [plan("z-image-turbo", f"--num-gpus 2 --network-speed 1 --nnodes {hosts}") for hosts in (1, 2)]
    assert ["not used" in text for text in printed] == [True, False]
