"""FLUX's single files and adapters, in the forms in which they are published."""

import re
import shlex
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from tests import single_files as forms
from tests.adapted import PLAIN, Adapted, pixels, using
from tests.changed import is_same
from tests.edits import WIDE
from tests.process import launch
from tests.reference import bfl
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.client import RequestError
from tests.reference.launcher import Launcher
from tests.test_published_files import plan, write_headers

DEV, KLEIN = "flux1-dev", "flux2-klein-base-4b"
BF16 = forms.cast(torch.bfloat16)
EDIT = replace(PLAIN, images=(WIDE,))


def tensors_of(folder, part):
    return {name: value for file in (folder / part).glob("*.safetensors") for name, value in load_file(file).items()}


def refusal(*words):
    with launch(*words) as process:
        return process.error()


@pytest.fixture(scope="module")
def server_for(adapted_for):
    """A function from a model to its server of one rank."""
    with ExitStack() as servers:
        yield cache(lambda model: servers.enter_context(adapted_for(model).serve()))


@pytest.fixture(scope="module")
def configs_for(tmp_path_factory):
    """A function from a model to a folder with its published configs, and no weights."""

    @cache
    def write(model):
        folder = tmp_path_factory.mktemp("configs")
        write_checkpoint(folder, Recipe(model), device=None)
        return folder

    return write


def test_diffusers_reads_bfls_names_as_these_tests_write_them(adapted_for):
    """Its reader for FLUX.1 works only at the published width."""
    tensors = tensors_of(adapted_for(KLEIN).checkpoint, "transformer")
    converted = convert_flux2_transformer_checkpoint_to_diffusers(bfl.single_file(tensors))
    assert converted.keys() == tensors.keys()
    assert [name for name in tensors if not torch.equal(converted[name], tensors[name])] == []


@pytest.mark.parametrize(
    ("model", "form", "layout"),
    [(DEV, forms.old_scaled_fp8, ""), (KLEIN, forms.new_scaled_fp8, ""), (KLEIN, BF16, "-tp 2")],
    ids=["FLUX.1 in FP8", "klein in FP8", "klein in bf16"],
)
def test_bfls_dit_matches_diffusers(adapted_for, tmp_path, model, form, layout):
    judge = Adapted(adapted_for(model).checkpoint, tmp_path)
    file = judge.replace_dit(tmp_path / "dit", form)
    with judge.serve("--transformer", str(file), *layout.split()) as server:
        judge.assert_drawn([PLAIN], [server.generate(PLAIN)])


@pytest.mark.parametrize(
    ("model", "encoders", "repository"),
    [
        (DEV, {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"}, "black-forest-labs/FLUX.1-dev"),
        (KLEIN, {"text_encoder": "qwen3_4b"}, "black-forest-labs/FLUX.2-klein-4B"),
    ],
)
def test_a_file_with_every_network_gets_a_command_that_works(adapted_for, tmp_path, model, encoders, repository):
    judge, path = adapted_for(model), tmp_path / "all.safetensors"
    folder, vae_naming = judge.checkpoint, forms.ldm_vae if model == DEV else dict
    networks = {f"text_encoders.{name}.transformer.": tensors_of(folder, part) for part, name in encoders.items()}
    networks["model.diffusion_model."] = bfl.single_file(tensors_of(folder, "transformer"))
    networks["vae."] = vae_naming(tensors_of(folder, "vae"))
    save_file({prefix + name: value for prefix, own in networks.items() for name, value in own.items()}, path)

    named, *flags = shlex.split(re.search("`omni-launch serve (.+?)`", refusal(path))[1])
    assert named == repository
    configs = shutil.copytree(folder, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors*"))
    with Launcher(configs).serve(*flags) as server:
        assert " WARN " not in server.run.stderr.read_text()
        assert is_same(pixels(server.generate(EDIT)), judge.exact(EDIT))


def published_dit(folder):
    """Return the shapes of a folder's DiT under BFL's names."""
    config = diffusers.FluxTransformer2DModel.load_config(folder / "transformer")
    with torch.device("meta"):
        tensors = getattr(diffusers, config["_class_name"]).from_config(config).state_dict()
    return {name: list(tensor.shape) for name, tensor in bfl.single_file(tensors).items()}


def flux1_fp8_scaled(shapes):
    """List a FLUX.1 DiT as ComfyUI's scaled FP8 files have it: all but the norms in FP8, the biases too."""
    tensors = {name: ("BF16" if name.endswith(".scale") else "F8_E4M3", shape) for name, shape in shapes.items()}
    layers = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
    tensors |= {f"{layer}.scale_{of}": ("F32", []) for layer in layers for of in ("input", "weight")}
    tensors["scaled_fp8"] = "F8_E4M3", [0]
    return {f"model.diffusion_model.{name}": stored for name, stored in tensors.items()}


def klein_fp8(shapes):
    """List klein's DiT as BFL's FP8 file has it: the blocks' linear layers in FP8, and the rest in bf16."""
    tensors = {name: ("BF16", shape) for name, shape in shapes.items()}
    for layer in (name.removesuffix(".weight") for name in shapes if re.fullmatch(r"\w+_blocks\..*\.weight", name)):
        tensors[f"{layer}.weight"] = "F8_E4M3", shapes[f"{layer}.weight"]
        tensors |= {f"{layer}.{of}_scale": ("F32", []) for of in ("input", "weight")}
    return tensors


@pytest.mark.parametrize(
    ("model", "listing", "saved_gib"),
    [(DEV, flux1_fp8_scaled, 11.1), ("flux2-klein-4b", klein_fp8, 3.4), ("flux2-klein-9b", klein_fp8, 8.1)],
)
def test_a_published_fp8_file_maps_and_stays_in_8_bits(configs_for, tmp_path, model, listing, saved_gib):
    folder = configs_for(model)
    path = write_headers(tmp_path / "dit.safetensors", listing(published_dit(folder)))
    (whole, _), (packed, _) = plan(folder), plan(folder, "--transformer", path)
    assert whole - packed == pytest.approx(saved_gib, abs=0.5)


@pytest.mark.parametrize(
    ("models", "changed", "named"),
    [
        (("flux1-schnell", DEV), {}, "black-forest-labs/FLUX.1-dev"),
        ((DEV, "flux1-schnell"), {}, "black-forest-labs/FLUX.1-schnell"),
        (("flux2-klein-4b", "flux2-klein-9b"), {}, "black-forest-labs/FLUX.2-klein-9B"),
        ((DEV, DEV), {"img_in.weight": [3072, 384]}, "FLUX.1 Fill"),
        ((DEV, DEV), {"img_in.weight": [3072, 128]}, "FLUX.1 Canny"),
    ],
)
def test_another_models_dit_is_refused_by_name(configs_for, tmp_path, models, changed, named):
    served, of_file = map(configs_for, models)
    tensors = {name: ("BF16", shape) for name, shape in (published_dit(of_file) | changed).items()}
    path = write_headers(tmp_path / "dit.safetensors", tensors)
    assert named in refusal("plan", served, "--transformer", path)


def test_a_misshapen_dit_of_the_right_model_is_not_only_sent_back_to_it(configs_for, tmp_path):
    shapes = published_dit(configs_for(DEV)) | {"txt_in.weight": [3072, 2048]}
    path = write_headers(tmp_path / "dit.safetensors", {name: ("BF16", shape) for name, shape in shapes.items()})
    message = refusal("plan", configs_for(DEV), "--transformer", path)
    assert "`txt_in.weight` has shape [3072, 2048]" in message
    assert "the file is damaged or of a variant" in message


def test_klein_4b_fits_a_cap_of_7_and_a_half_gib(configs_for):
    held, streamed = plan(configs_for("flux2-klein-4b"), "--max-gpu-memory", 7.5)
    assert held <= 7.5
    assert streamed > 0


@pytest.mark.parametrize(
    ("model", "form"),
    [
        *((DEV, form) for form in ("diffusers", "onetrainer", "kohya-fused", "comfyui-block-diagonal", "xlabs")),
        *((KLEIN, form) for form in ("diffusers", "peft", "kohya-fused", "ai-toolkit-fused", "lokr-first-pair")),
    ],
)
def test_an_adapters_form_matches_diffusers(adapted_for, server_for, model, form):
    """A fused form has BFL's names. tests/test_families.py has the forms of ComfyUI, fused LoKr and deltas."""
    judge = adapted_for(model)
    request = replace(using(judge.adapter(form, dtype="bf16"), scale=0.8), true_cfg_scale=None)
    reply = server_for(model).generate(request)
    judge.assert_drawn([request], [reply])
    assert reply.warnings == ()


@pytest.mark.parametrize(
    ("model", "form", "layers"),
    [
        pytest.param(DEV, "diffusers-plain", r"single.*\.(to_k|proj_mlp)", id="parts of a fused input"),
        pytest.param(
            DEV, "diffusers-plain", r"time_text_embed\.(guidance|text)_embedder.*", id="what modulation reads"
        ),
        pytest.param(KLEIN, "kohya-fused", r"norm_out\.linear", id="the layer with swapped halves"),
    ],
)
def test_an_adapter_may_update_only_some_layers(adapted_for, server_for, model, form, layers):
    judge = adapted_for(model)
    requests = [using(judge.adapter(form, layers=layers, size=0.7)), PLAIN]
    judge.assert_drawn(requests, [*map(server_for(model).generate, requests)])


def with_more_tensors(judge, name, more):
    source = judge.adapter("kohya-fused", dtype="bf16")
    save_file(load_file(judge.file(source)) | more, judge.file(name))
    judge.updates[name] = judge.updates[source]
    return using(name)


def test_the_text_encoders_part_of_an_adapter_is_named_in_a_warning(adapted_for, server_for):
    layers = ["lora_te1_text_model_encoder_layers_0_mlp_fc1", "lora_te2_encoder_block_0_layer_0_SelfAttention_q"]
    more = {f"{layer}.lora_{matrix}.weight": torch.ones(4, 4) for layer in layers for matrix in ("down", "up")}
    request = with_more_tensors(adapted_for(DEV), "with-encoders", more)
    reply = server_for(DEV).generate(request)
    adapted_for(DEV).assert_drawn([request], [reply])
    [warning] = reply.warnings
    assert any(key in warning for key in more)


def test_an_adapter_for_canny_or_depth_is_refused(adapted_for, server_for):
    """Those widen the DiT's input for a second picture."""
    request = with_more_tensors(adapted_for(DEV), "canny", {"lora_unet_img_in.lora_down.weight": torch.ones(4, 128)})
    with pytest.raises(RequestError, match="img_in") as refused:
        server_for(DEV).generate(request)
    assert refused.value.status == 400


def test_a_folder_of_another_network_is_told_which_flag_takes_it(configs_for):
    dev, klein = configs_for(DEV), configs_for(KLEIN)
    assert refusal(dev, "--text-encoder", dev / "text_encoder_2").endswith("give it to --text-encoder-2")
    assert 'is "AutoencoderKLFlux2", and --vae takes "AutoencoderKL"' in refusal(dev, "--vae", klein / "vae")
