"""The commands other than `serve`, and what all of them print."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.process import BASE, draw, launch, receive, screen_of, send
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.matching import pixel_checks

MANUAL = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
SAMPLING = ["--size", BASE["size"], "--steps", BASE["num_inference_steps"], "--seed", BASE["seed"]]


def generate(model, output, *flags, **options):
    return launch("generate", BASE["prompt"], "--model", model, "-o", output, *SAMPLING, *flags, **options)


def test_generate_draws_what_the_server_draws(turbo_folder, tmp_path):
    output = tmp_path / "kettle.png"
    flags = ["--guidance_scale", 3, "--negative-prompt", "blurry", "--cfg-normalization", "true"]
    with generate(turbo_folder, output, *flags) as process:
        process.succeeds()
        assert process.stdout == f"Saved {output} (seed 7)\n"
        assert "\x1b" not in process.stderr
    with launch(turbo_folder) as server:
        fields = {"guidance_scale": 3, "negative_prompt": "blurry", "extra_params": {"cfg_normalization": True}}
        assert draw(server.port, response_format="file", embed_settings=True, **fields).body == output.read_bytes()


def test_several_images_are_numbered(turbo_folder, tmp_path):
    with generate(turbo_folder, tmp_path / "a.jpg", "-n", 2) as process:
        process.succeeds()
    assert {path.name: Image.open(path).format for path in tmp_path.iterdir()} == {"a-0.jpg": "JPEG", "a-1.jpg": "JPEG"}


def test_the_profile_is_written_before_the_image_is_delivered(turbo_folder, tmp_path):
    profile = tmp_path / "profile.json"
    with launch(turbo_folder, "--profile", profile) as server:
        server.await_health()
        profile.unlink()
        assert draw(server.port).status == 200
        assert isinstance(json.loads(profile.read_text()), list)


def test_a_terminal_gets_progress_bars(speck_folder, tmp_path):
    flags = ["--model", speck_folder, "-o", tmp_path / "a.png", "--size", "256x256", "--steps", 50]
    shown = screen_of("generate", BASE["prompt"], *flags)
    assert "Denoising" in shown
    assert "/50 steps" in shown


def test_a_terminal_gets_a_bar_for_the_weights(tmp_path):
    shown = screen_of("generate", BASE["prompt"], "-o", tmp_path / "a.png", *SAMPLING)
    assert re.search(r"Loading .*B/\d+\.\d+ MiB", shown)


def test_the_demo_is_unpacked_once_and_repaired(tmp_path):
    def run():
        with generate("demo", tmp_path / "a.png", XDG_CACHE_HOME=tmp_path) as process:
            process.succeeds()
        [index] = (tmp_path / "omni").glob("*/model_index.json")
        return index, index.parent / "vae" / "config.json"

    kept, removed = run()
    written = kept.stat().st_mtime_ns
    removed.unlink()
    run()
    assert kept.stat().st_mtime_ns == written


def test_the_demo_needs_no_cache(tmp_path):
    (tmp_path / "file").touch()
    with generate("demo", tmp_path / "a.png", XDG_CACHE_HOME=tmp_path / "file", TMPDIR=tmp_path) as process:
        process.succeeds()


def test_generate_takes_a_layout(turbo_folder, tmp_path):
    for name, flags in [("one.png", []), ("four.png", ["--ring", 2, "-tp", 2])]:
        with generate(turbo_folder, tmp_path / name, *flags) as process:
            process.succeeds()
    one, four = (np.array(Image.open(tmp_path / name)) for name in ("one.png", "four.png"))
    assert all(check.passed for check in pixel_checks(four, one))


def test_dummy_weights_need_only_the_configs_and_are_the_same_on_every_rank(configs_folder, tmp_path):
    for name, flags in [("one.png", []), ("two.png", ["--cfg-parallel-size", 2])]:
        with generate(configs_folder, tmp_path / name, "--load-format", "dummy", "--guidance-scale", 2, *flags) as run:
            run.succeeds()
            assert "the weights are random" in run.stderr
    one, two = (np.array(Image.open(tmp_path / name)) for name in ("one.png", "two.png"))
    assert all(check.passed for check in pixel_checks(two, one))
    assert one.std() > 0


def test_plan_explains_what_num_gpus_chooses(turbo_folder, tmp_path):
    flags = ["--num-gpus", 4, "--link-speed", 100, "--matrix-rate", 0.1]
    request = ["--default-sampling-params", json.dumps(BASE)]
    with launch("plan", turbo_folder, *flags, *request, CUDA_VISIBLE_DEVICES="") as plan:
        plan.succeeds()
        assert all(text in plan.stdout for text in ("predictions", "\n--usp 4 ", "\n-tp 4 ", "\n-dp 4 "))
        best = re.search(r"Best is (.+?): ", plan.stdout)[1]
    with generate(turbo_folder, tmp_path / "a.png", *flags) as process:
        process.succeeds()
        assert f"--num-gpus 4 chose {best}: " in process.stderr
        assert "measuring" not in process.stderr


def test_plan_takes_the_hardware_and_a_layout(turbo_folder):
    flags = ["--usp", 2, "--size", "2048x1024", "--gpu-memory", 0.001, "--link-speed", 25]
    with launch("plan", turbo_folder, *flags, CUDA_VISIBLE_DEVICES="") as plan:
        plan.succeeds()
        assert all(text in plan.stdout for text in ("2048x1024", "25 GB/s", "No layout fits, and no setting"))
        assert "Best is" not in plan.stdout
        assert re.search(r"^--usp 2 .* does not fit  <- yours$", plan.stdout, re.MULTILINE)


def test_plan_counts_what_fp8_saves(tmp_path):
    write_checkpoint(tmp_path, Recipe("z-image-turbo"), device=None)

    def seconds(*flags):
        with launch("plan", tmp_path, *flags, CUDA_VISIBLE_DEVICES="") as plan:
            plan.succeeds()
            return float(plan.stdout.splitlines()[3].split()[-2])

    assert 0.5 < seconds("-q", "fp8") / seconds() < 0.75


def test_doctor_without_a_gpu():
    with launch("doctor", CUDA_VISIBLE_DEVICES="") as process:
        process.succeeds()
        assert "will run on the CPU" in process.stdout


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["./no-such-folder"], "no folder `./no-such-folder`"),
        (["doctr"], "`omni-launch doctor`"),
        (["--prot", 1], "--port"),
        (["--usp", 0], "--ulysses-degree"),
        (["--dtype", "f16"], "--dtype"),
        (["generate"], "<PROMPT>"),
        (["generate", " "], "`prompt`"),
        (["generate", "a cat", "-o", "cat.gif"], ".webp"),
        (["generate", "a cat", "-o", "/no/such/folder/cat.png"], "does not exist"),
        (["generate", "a cat", "--device", "cuda"], "--device cpu"),
    ],
    ids=str,
)
def test_a_mistake_ends_in_one_line(turbo_folder, words, named):
    with launch(*words, OMNI_MODEL=turbo_folder, CUDA_VISIBLE_DEVICES="") as process:
        assert named in process.error()
        assert process.stdout == ""


def test_the_tip_for_a_misspelt_flag_works(speck_folder, tmp_path):
    with generate(speck_folder, tmp_path / "a.png", "--guidance", 2) as process:
        tip = re.search("the nearest flag is '(.+?)'", process.error())[1]
    with generate(speck_folder, tmp_path / "a.png", tip, 2) as process:
        process.succeeds()


@pytest.mark.parametrize(
    ("name", "contents", "named"),
    [
        ("models/dit.safetensors", b'{"layers.0.attention.qkv.weight": {}}', "is a single safetensors file"),
        ("style.safetensors", b'{"layers.0.attention.to_q.lora_A.weight": {}}', "is a LoRA adapter"),
        ("models/dit-Q4_K_M.GGUF", b"GGUF", "is a single GGUF file"),
    ],
)
def test_a_single_file_as_the_model_is_explained(name, contents, named, tmp_path, monkeypatch):
    """`models/dit.safetensors` could also be a Hugging Face id."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / name).write_bytes(contents)
    with launch(name, HF_HUB_OFFLINE=1) as process:
        assert named in process.error()


def test_a_settings_file_as_the_model_works_where_the_error_says(speck_folder, tmp_path):
    settings = tmp_path / "omni.yaml"
    settings.write_text(f"model: {speck_folder}\nserved_model_name: 1.10\n")
    with launch(settings) as process:
        flag = re.search("give it with (.+)", process.error())[1]
    with launch(flag, settings) as server:
        assert draw(server.port, model="1.10").status == 200


@pytest.mark.parametrize("command", ["serve", "generate", "plan", "doctor"])
def test_the_manual_has_every_flag(command):
    with launch(command, "--help") as process:
        process.succeeds()
        flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", process.stdout, re.MULTILINE))
    assert "--config" in flags
    assert {flag for flag in flags if f"`{flag}`" not in MANUAL} == {"--help"}


@pytest.mark.parametrize("part", ["model_index.json", "vae/diffusion_pytorch_model.safetensors"])
def test_a_file_of_a_folder_leads_to_the_folder(speck_folder, part, tmp_path):
    with generate(speck_folder / part, tmp_path / "a.png") as process:
        folder = re.search("give the folder, `(.+)`", process.error())[1]
    with generate(folder, tmp_path / "a.png") as process:
        process.succeeds()


def test_each_key_of_a_variable_opens_the_api(speck_folder):
    with launch(speck_folder, OMNI_API_KEY="007\r\n1.10 third") as server:
        keys = {"007": 200, "1.10": 200, "third": 200, "7": 401, "1.1": 401}
        replies = {
            key: send(server.port, "GET", "/v1/models", None, {"Authorization": f"Bearer {key}"}) for key in keys
        }
        assert {key: receive(reply).status for key, reply in replies.items()} == keys


@pytest.mark.parametrize("variable", ["OMNI_API_KEY", "VLLM_API_KEY"])
def test_an_empty_key_does_not_leave_the_api_open(variable):
    with launch(**{variable: ""}) as process:
        assert re.match(f"error: {variable}: .* must not be blank", process.error())
        assert process.stdout == ""
