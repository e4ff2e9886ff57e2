"""What is particular to FLUX.1 and FLUX.2 klein: their stages, prompts, guidance, defaults and sizes.

tests/test_families.py has their layouts and every feature that they share with the other families.
"""

import json
from dataclasses import replace
from itertools import cycle, islice

import pytest

from tests.adapted import pixels
from tests.batching import generate_in_one_batch
from tests.caching import cached
from tests.changed import edit_json, is_same, set_keys
from tests.edits import SQUARE, STRIP, TALL, UPRIGHT, WIDE, mask
from tests.process import eventually, get, launch
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.client import Request, RequestError
from tests.reference.compare import main as compare
from tests.reference.launcher import Launcher
from tests.reference.matching import relative_error
from tests.reference.photos import photo
from tests.reference.pipeline import Reference
from tests.reference.stages import EDITING_STAGES, FLUX1_STAGES, STAGES
from tests.reference.tokenizer import WORDS

DEV, SCHNELL, KONTEXT = "flux1-dev", "flux1-schnell", "flux1-kontext"
KLEIN, KLEIN_BASE = "flux2-klein-4b", "flux2-klein-base-4b"
SMALL = Request(width=48, height=32, steps=2, guidance=1.0)
AWKWARD = "\n It's  2048!\tA CAT, 一只橘猫 cafe\u0301 🦊</s><|endoftext|> dog </think>"


@pytest.fixture
def pair(pair_for, model):
    return pair_for(Recipe(model, tiny=True))


def words(count):
    return " ".join(islice(cycle(WORDS.split()), count))


def assert_matches(pair, request, asked_of_diffusers=None):
    reply = pair.omni.generate(request)
    assert is_same(pixels(reply), *pair.diffusers.pictures(asked_of_diffusers or request))
    return reply


@pytest.mark.parametrize(
    ("model", "absent"), [(SCHNELL, {"vision"}), (KONTEXT, {"vision"}), (KLEIN_BASE, {"vision", "pooled"})]
)
def test_each_stage_matches_diffusers(checkpoint_for, model, absent, tmp_path):
    folder, report = checkpoint_for(Recipe(model, tiny=True)), tmp_path / "report.json"
    assert compare([str(folder), "--size", "80x64", "--steps", "2", "--edit", "--json", str(report)]) == 0
    figures = {check["name"]: check["value"] for check in json.loads(report.read_text())["checks"]}
    stages = STAGES | FLUX1_STAGES | EDITING_STAGES
    assert all(figures[title] < 1e-4 for name, title in stages.items() if name not in absent), figures


@pytest.mark.parametrize("model", [KONTEXT, KLEIN])
def test_diffusers_bf16_errors_are_small_enough_for_the_rule_to_mean_something(checkpoint_for, model):
    """A timestep or a guidance that bf16 rounds would inflate them. See `EMBEDDED_GUIDANCE`."""
    reference = Reference(checkpoint_for(Recipe(model, tiny=True)))
    inputs = reference.stage_inputs(replace(SMALL, steps=1, images=(SQUARE,)))
    exact = reference.stages(inputs)
    reference.convert_to_bf16()
    errors = {name: relative_error(values, exact[name]) for name, values in reference.stages(inputs).items()}
    assert all(0 < error < 0.05 for error in errors.values()), errors


@pytest.mark.parametrize(
    ("model", "defaults"),
    [
        (SCHNELL, {"num_inference_steps": 4, "true_cfg_scale": 1}),
        (DEV, {"num_inference_steps": 28, "guidance_scale": 3.5, "true_cfg_scale": 1}),
        (KONTEXT, {"num_inference_steps": 28, "guidance_scale": 3.5, "true_cfg_scale": 1}),
        (KLEIN, {"num_inference_steps": 4}),
        (KLEIN_BASE, {"num_inference_steps": 50, "guidance_scale": 4}),
    ],
)
def test_the_defaults_are_the_usual_ones(pair, defaults):
    stated = get(pair.omni.port, "/v1/status").json()["model"]["defaults"]
    names = {"num_inference_steps", "guidance_scale", "true_cfg_scale"}
    assert {name: value for name, value in stated.items() if name in names} == defaults
    request = Request(width=16, height=16, steps=None if defaults["num_inference_steps"] == 4 else 2)
    explicit = replace(request, steps=request.steps or 4, guidance=defaults.get("guidance_scale"))
    assert assert_matches(pair, request, explicit).warnings == ()


@pytest.mark.parametrize("model", [DEV, KONTEXT, KLEIN])
def test_the_default_size_of_a_published_checkpoint_is_1024x1024(tmp_path, model):
    write_checkpoint(tmp_path, Recipe(model, tiny=True, dit_layers=1), None)
    edit_json(tmp_path / "model_index.json", lambda index: index.pop("_omni_defaults"))
    with launch(tmp_path, "--load-format", "dummy") as server:
        assert eventually(lambda: get(server.port, "/v1/status").json().get("model"))["defaults"]["size"] == "1024x1024"


@pytest.mark.parametrize(
    ("model", "change"),
    [
        pytest.param(DEV, {"guidance": 2.5}, id="embedded guidance"),
        pytest.param(DEV, {"true_cfg_scale": 2.0}, id="true CFG with no negative prompt"),
        pytest.param(KLEIN_BASE, {"guidance": 2.5}, id="CFG with no negative prompt"),
        pytest.param(KLEIN_BASE, {"steps": 1}, id="one step"),
    ],
)
def test_a_changed_request_matches_diffusers_and_changes_the_picture(pair, change):
    changed = assert_matches(pair, replace(SMALL, **change))
    assert not is_same(pixels(changed), pixels(pair.omni.generate(SMALL)))


@pytest.mark.parametrize(("model", "rows"), [(SCHNELL, 256), (DEV, 512), (KLEIN, 512)])
def test_prompts_are_padded_and_cut_to_the_published_length(pair_for, model, rows):
    pair = pair_for(Recipe(model, tiny=True, dit_layers=1, real_text_rows=True))
    assert len(pair.diffusers.embed("a cat")) == rows
    assert_matches(pair, replace(SMALL, prompt=AWKWARD, steps=1))
    pipe = pair.diffusers.pipe
    if hasattr(pipe, "tokenizer_2"):
        around = len(pipe.tokenizer_2("").input_ids)
    else:
        message = [{"role": "user", "content": ""}]
        text = pipe.tokenizer.apply_chat_template(
            message, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        around = len(pipe.tokenizer(text).input_ids)
    for tokens in (rows, rows + 1):
        [picture] = assert_matches(pair, replace(SMALL, prompt=words(tokens - around), steps=1)).pictures
        assert picture.prompt_truncated == (tokens > rows)


@pytest.mark.parametrize("model", [SCHNELL, KLEIN])
def test_a_distilled_model_ignores_guidance_scale_and_says_so(pair):
    [warning] = assert_matches(pair, replace(SMALL, guidance=5.0), SMALL).warnings
    assert warning.startswith("`guidance_scale`")


@pytest.mark.parametrize(
    ("model", "images"), [(DEV, ()), (KONTEXT, ()), (KONTEXT, (WIDE,)), (KLEIN, ()), (KLEIN, (WIDE,))]
)
def test_the_size_that_is_asked_for_is_kept(pair, images):
    reply = assert_matches(pair, replace(SMALL, images=images, width=70, height=37))
    assert pixels(reply).shape == (37, 70, 3)


@pytest.mark.parametrize(
    ("model", "images", "size"),
    [
        # These are 1456x720 and 672x1568 at the published area. The second's ratio is taken from 48x128.
        pytest.param(KONTEXT, (photo(130, 70),), (176, 80), id="Kontext, wide"),
        pytest.param(KONTEXT, (photo(63, 131),), (80, 192), id="Kontext, tall"),
        pytest.param(KLEIN, (UPRIGHT, WIDE), (64, 96), id="klein, cropped"),
        pytest.param(KLEIN, (WIDE, UPRIGHT, SQUARE, WIDE), (112, 64), id="klein, shrunk"),
    ],
)
def test_the_first_reference_gives_the_default_size(pair, images, size):
    width, height = size
    reply = assert_matches(pair, replace(SMALL, images=images, width=width, height=height, auto_size=True))
    assert pixels(reply).shape == (height, width, 3)


@pytest.mark.parametrize(
    ("model", "further", "size"), [(KONTEXT, (), (160, 80)), (KLEIN, (), (112, 64)), (KLEIN, (UPRIGHT,), (112, 64))]
)
def test_inpainting_takes_the_size_that_its_picture_has_as_a_reference(pair, further, size):
    request = replace(SMALL, images=(WIDE, *further), mask=mask(150, 90), strength=1.0, auto_size=True)
    reply = assert_matches(pair, replace(request, width=size[0], height=size[1]))
    assert pixels(reply).shape == (*reversed(size), 3)


@pytest.mark.parametrize("model", [DEV, KLEIN])
def test_tea_cache_has_flux1s_polynomial(pair):
    """Between equal noise levels nothing changes, so each step drifts by the constant: 0.26, where Qwen's is 0.02."""
    request = replace(SMALL, steps=4, sigmas=(0.5,) * 4)
    [picture] = pair.omni.generate(cached(request, "tea_cache", rel_l1_thresh=0.3)).pictures
    assert picture.computed_steps == 2


def test_no_job_computes_its_modulation_twice(checkpoint_for, monkeypatch):
    """Each prompt has its own, and together these five have more steps than the cache holds."""
    monkeypatch.setenv("RUST_LOG", "info,omni_models::cache=trace")
    requests = [replace(SMALL, prompt=words(count), width=16, height=16, steps=41) for count in range(1, 6)]
    with Launcher(checkpoint_for(Recipe(DEV, tiny=True, dit_layers=1))).serve() as server:
        before = server.run.stderr.read_text().count("::Timesteps")
        generate_in_one_batch(server, requests)
        computed = server.run.stderr.read_text().count("::Timesteps") - before
    assert computed == len(requests) + 1, "the other one is for the fillers"


@pytest.mark.parametrize("model", [KLEIN])
def test_the_order_of_references_matters(pair):
    request = replace(SMALL, images=(UPRIGHT, WIDE))
    ours = pixels(pair.omni.generate(replace(request, images=(WIDE, UPRIGHT))))
    assert not is_same(ours, *pair.diffusers.pictures(request))


@pytest.mark.parametrize(
    ("model", "change", "named"),
    [
        (KLEIN, {"images": (WIDE, TALL)}, "57x131.*at least 64 pixels"),
        (KLEIN, {"images": (photo(513, 64),)}, "513x64.*8:1"),
        (KLEIN, {"images": (WIDE,), "strength": 0.5}, "strength"),
        (KONTEXT, {"images": (WIDE, STRIP)}, "image"),
    ],
    ids=["a small reference", "a long one", "a strength", "two references"],
)
def test_a_picture_that_the_model_cannot_use_is_refused(pair, change, named):
    with pytest.raises(RequestError, match=named) as refusal:
        pair.omni.generate(replace(SMALL, **change))
    assert refusal.value.status == 400


@pytest.mark.parametrize(("model", "layout"), [(DEV, "-tp 3"), (KLEIN_BASE, "--usp 4")])
def test_more_ranks_than_a_network_has_heads(checkpoint_for, pair, model, layout):
    with Launcher(checkpoint_for(Recipe(model, tiny=True))).serve(*layout.split()) as server:
        assert is_same(pixels(server.generate(SMALL)), *pair.diffusers.pictures(SMALL))


@pytest.mark.parametrize("model", [DEV, "flux2-klein-9b"])
def test_a_checkpoint_that_transformers_5_saved(checkpoint_for, model):
    """CLIP's names then lack `text_model.`. Unlike the 4B's text encoder, the 9B's has an `lm_head`."""
    folder = checkpoint_for(Recipe(model, tiny=True, layout="resaved", dit_layers=1))
    with Launcher(folder).serve() as server:
        assert is_same(pixels(server.generate(SMALL)), *Reference(folder).pictures(SMALL))
        assert " WARN " not in server.run.stderr.read_text()


@pytest.mark.parametrize(
    ("pipeline", "named"),
    [
        ("Flux2Pipeline", "FLUX.2 dev"),
        ("FluxFillPipeline", "FLUX.1 Fill"),
        ("FluxControlPipeline", "FLUX.1 Canny"),
        ("StableDiffusionXLPipeline", "SDXL"),
        ("WanPipeline", "Wan"),
    ],
)
def test_another_pipeline_is_refused_by_name_with_those_that_are_served(configs_folder, pipeline, named):
    set_keys(configs_folder / "model_index.json", _class_name=pipeline)
    with launch(configs_folder) as process:
        cause, _, remedy = process.error().partition("is not supported")
    assert named in cause.replace(pipeline, "")
    assert all(model in remedy for model in ("Z-Image", "Qwen-Image", "FLUX.2 klein", "FLUX.1 schnell", "Kontext"))


@pytest.mark.parametrize("model", [SCHNELL])
def test_a_text_in_chunks_attends_with_an_image_that_is_too_small_for_them(pair, checkpoint_for, model):
    """Each rank has three of the image's tokens, and many more of the padded prompt's."""
    with Launcher(checkpoint_for(Recipe(model, tiny=True))).serve("--usp", "2", "--chunk-tokens", "4") as server:
        assert is_same(pixels(server.generate(SMALL)), *pair.diffusers.pictures(SMALL))
