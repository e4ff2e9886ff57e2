"""When a checkpoint's file is added or saved another way, Omni draws what diffusers draws or names the file."""

import codecs
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers, processors

from tests.changed import PROMPT, edit_json, is_same, set_keys, with_comfyui_names

STEMS = {"text_encoder": "model", "transformer": "diffusion_pytorch_model", "vae": "diffusion_pytorch_model"}
SHARDED = ["text_encoder", "transformer"]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 11422654\n"
OWN_TEMPLATE = "<|im_start|>system\nPaint it.{{ eos_token }}\n{{ messages[0]['content'] | trim }}"
BUSY_TEMPLATE = """
{% macro turn(role, text) %}
    {{- '<|im_start|>' ~ role ~ '\\n' + text + eos_token }}
{% endmacro %}
{% set found = namespace(last=messages | length - 1) %}
{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages[::-1] %}
    {% if message.content is string and not message.content.startswith('<tool>') or message.tool_calls %}
        {% set found.last = loop.index0 %}
        {% generation %}{{ turn(message.role, message.content.split('</think>')[-1].lstrip('A')) }}{% endgeneration %}
        {% break %}
    {% endif %}
{% endfor %}
{{ found.last }} {{ tools }} {{ bos_token }} {{ add_generation_prompt }}
{%- if enable_thinking is defined and enable_thinking is false %}<think>{% endif %}
"""
"""It has the statements, Python methods and white space rules that Qwen3's template and its fine-tunes rely on."""


@pytest.fixture
def original(original_for):
    return original_for("z-image-turbo")


@pytest.fixture
def folder(original):
    with original.copy() as copy:
        yield copy


def tensors_in(part):
    return {name: value.clone() for file in part.glob("*.safetensors") for name, value in load_file(file).items()}


def tuned(tensors):
    return {name: value * 1.25 for name, value in tensors.items()}


def take_weights(part):
    """Remove a component's weight files, and return its tensors."""
    tensors = tensors_in(part)
    for file in part.glob("*.safetensors*"):
        file.unlink()
    return tensors


def rename_tensors(part, rename):
    tensors = {rename(name): value for name, value in take_weights(part).items()}
    save_file(tensors, part / f"{STEMS[part.name]}.safetensors")


def drawn(original, folder, part, *, changed, prompt=PROMPT):
    """Check that Omni draws diffusers' picture, and whether that is the original's. Return the warnings."""
    ours = original.omni(folder, prompt)
    assert ours.picture is not None, ours.error
    assert is_same(ours.picture, original.diffusers(folder, part, prompt))
    plain = original.picture if prompt == PROMPT else original.diffusers(original.folder, "scheduler", prompt)
    assert is_same(ours.picture, plain) != changed
    return ours.warnings


def unchanged(original, folder):
    """Check that Omni draws the original's picture. Return the warnings."""
    ours = original.omni(folder)
    assert ours.picture is not None, ours.error
    assert is_same(ours.picture, original.picture)
    return ours.warnings


def refusal(original, folder, *, damaged=False):
    """Return Omni's error, which may ask for a new download only if a file is absent or damaged."""
    error = original.omni(folder).error
    assert error
    assert ("download or copy" in error) == damaged, error
    return error


def test_a_pipeline_that_was_saved_in_place(original, folder):
    """The old shards' index is left behind by transformers. diffusers removes its own, so that one is put back."""
    stale = folder / "transformer/diffusion_pytorch_model.safetensors.index.json"
    index = stale.read_text()
    original.reference.pipe.save_pretrained(folder)
    assert (folder / "text_encoder/model.safetensors.index.json").exists()
    assert drawn(original, folder, "", changed=False) == ""
    stale.write_text(index)
    error = refusal(original, folder)
    assert f"{stale}: this index is stale" in error
    assert "remove it" in error


def test_qwen_image_saved_by_todays_libraries_has_no_unknown_key(original_for, tmp_path):
    original = original_for("qwen-image")
    original.reference.pipe.save_pretrained(tmp_path / "model")
    assert unchanged(original, tmp_path / "model") == ""


@pytest.mark.parametrize(("part", "winner"), [("text_encoder", "single"), ("transformer", "shards")])
def test_a_single_file_beside_shards_of_other_weights(original, folder, part, winner):
    single = folder / part / f"{STEMS[part]}.safetensors"
    save_file(tuned(tensors_in(folder / part)), single)
    warnings = drawn(original, folder, part, changed=winner == "single")
    assert ("-00001-of-" if winner == "single" else single.name) in warnings


def test_weights_that_diffusers_passes_over_are_passed_over_and_named(original, folder):
    strays = []
    for part, stem in STEMS.items():
        other, pickle = tuned(tensors_in(folder / part)), "pytorch_model" if part == "text_encoder" else stem
        names = [f"{stem}.fp16", f"{stem}.ema-00001-of-00001", f"{stem}-00001-of-00099", "my-finetune"]
        for name in names:
            save_file(other, folder / part / f"{name}.safetensors")
        index = {"metadata": {}, "weight_map": dict.fromkeys(other, f"{names[1]}.safetensors")}
        (folder / part / f"{stem}.safetensors.index.ema.json").write_text(json.dumps(index))
        torch.save(other, folder / part / f"{pickle}.bin")
        strays += [*names, f"{pickle}.bin"]
    save_file({"transformer.layers.0.lora_A.weight": torch.ones(1)}, folder / "pytorch_lora_weights.safetensors")
    warnings = drawn(original, folder, "", changed=False)
    assert [name for name in (*strays, "pytorch_lora_weights") if name not in warnings] == []


def test_litter_changes_nothing(original, folder):
    litter = ["README.md", ".gitattributes", "text_encoder/README.md", ".cache/huggingface/.gitignore"]
    for part, stem in STEMS.items():
        litter += [f"{part}/{stem}.safetensors{end}" for end in (".incomplete", ".part", ".crdownload", ".lock", ".1")]
        litter += [f"{part}/._{stem}.safetensors", f".cache/huggingface/download/{part}/{stem}.safetensors.metadata"]
        litter += [f"{part}/config.json.bak", f"{part}/checkpoint-500/{stem}.safetensors"]
    for name in litter:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"litter")
    (folder / "text_encoder/generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    (folder / "text_encoder/model.safetensors").symlink_to("a blob that never arrived")
    ours = original.omni(folder)
    assert is_same(ours.picture, original.diffusers(folder, ""))
    assert is_same(ours.picture, original.picture)


@pytest.mark.parametrize("part", ["text_encoder", "vae"])
def test_a_variant_alone_is_refused_with_a_remedy_that_works(original, folder, part):
    shutil.rmtree(folder / part)
    component = original.reference.pipe.components[part]
    component.save_pretrained(folder / part, variant="fp16", max_shard_size="150KB" if part in SHARDED else "1GB")
    old, new = re.search(r"only the variant (\S+); to use it, rename it to (\S+)", refusal(original, folder)).groups()
    assert "fp16" in old
    (folder / part / old).rename(folder / part / new)
    drawn(original, folder, part, changed=False)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("diffusion_pytorch_model.bin", "a pickle"),
        ("z-image-Q4_K.gguf", "give such weights with `--transformer "),
        ("my-finetune.safetensors", "rename it to diffusion_pytorch_model.safetensors"),
        ("adapter_model.safetensors", "merge it"),
    ],
)
def test_weights_in_another_form_are_named(original, folder, name, named):
    save_file(take_weights(folder / "transformer"), folder / "transformer" / name)
    error = refusal(original, folder)
    assert name in error
    assert named in error


def test_a_pickle_under_another_name_is_no_damaged_file(original, folder):
    torch.save(take_weights(folder / "vae"), folder / "vae/diffusion_pytorch_model.safetensors")
    assert "a PyTorch pickle" in refusal(original, folder)


def test_weights_under_comfyuis_names(original, folder):
    tensors = take_weights(folder / "transformer")
    for prefix in ("", "model.diffusion_model."):
        renamed = with_comfyui_names(tensors, prefix)
        save_file(renamed, folder / "transformer/diffusion_pytorch_model.safetensors")
        assert "ComfyUI" in refusal(original, folder)


@pytest.mark.parametrize(
    ("part", "rename", "named"),
    [
        ("vae", lambda name: name.replace("mid_block.resnets.0", "mid.block_1"), "ComfyUI"),
        ("transformer", lambda name: f"_orig_mod.{name}", "`_orig_mod.`"),
        ("transformer", lambda name: name.replace("to_q.", "to_q.base_layer."), "adapter that is not merged"),
        ("text_encoder", lambda name: f"base_model.model.{name}", "`base_model.model.`"),
        ("transformer", lambda name: name.replace("layers.", "blocks."), "config and the weights of one model"),
    ],
    ids=["ComfyUI's VAE", "torch.compile", "PEFT's layers", "PEFT's wrapper", "another model"],
)
def test_weights_under_other_names(original, folder, part, rename, named):
    rename_tensors(folder / part, rename)
    assert named in refusal(original, folder)


def test_quantised_weights_are_named(original, folder):
    tensors = {name: value.to(torch.float8_e4m3fn) for name, value in take_weights(folder / "transformer").items()}
    save_file(tensors, folder / "transformer/diffusion_pytorch_model.safetensors")
    assert re.search(f"is F8_E4M3.*`--transformer {folder}/transformer`", refusal(original, folder))


def add_adapter(part, module):
    """Write what PEFT's `save_pretrained` writes."""
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [module]}
    (part / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{module}.lora_{side}.weight": torch.ones(1, 1) for side in "AB"}
    save_file(tensors, part / "adapter_model.safetensors")


def test_an_adapter_that_transformers_would_apply_is_refused(original, folder):
    add_adapter(folder / "text_encoder", "layers.0.self_attn.q_proj")
    assert "text_encoder/adapter_config.json" in refusal(original, folder)
    (folder / "text_encoder/adapter_config.json").unlink()
    assert "adapter_model.safetensors" in unchanged(original, folder)


def test_an_adapter_that_diffusers_would_ignore_is_named(original, folder):
    extra = {"layers.0.attention.to_q.lora_A.weight": torch.ones(1, 64)}
    save_file(take_weights(folder / "transformer") | extra, folder / "transformer/diffusion_pytorch_model.safetensors")
    add_adapter(folder / "transformer", "layers.0.attention.to_q")
    warnings = drawn(original, folder, "transformer", changed=False)
    assert "adapter_model.safetensors" in warnings
    assert "to_q.lora_A.weight" in warnings


@pytest.mark.parametrize(
    "pattern",
    [
        "model_index.json",
        "scheduler/scheduler_config.json",
        "vae/config.json",
        "vae/*.safetensors",
        "text_encoder/*.index.json",
        "transformer/*-00002-of-*",
    ],
)
def test_a_file_whose_download_was_interrupted(original, folder, pattern):
    [file] = folder.glob(pattern)
    contents = file.read_bytes()
    file.rename(f"{file}.incomplete")
    assert file.name in refusal(original, folder, damaged=True)
    file.write_bytes(contents[: len(contents) // 2])
    assert file.name in refusal(original, folder, damaged=True)


def test_a_file_that_aria2_has_allocated_and_not_filled(original, folder):
    file = folder / "vae/diffusion_pytorch_model.safetensors"
    file.write_bytes(file.read_bytes()[:-5000] + bytes(5000))
    file.with_suffix(".safetensors.aria2").touch()
    assert f"{file}.aria2" in refusal(original, folder)


@pytest.mark.parametrize("name", ["tokenizer/tokenizer.json", "vae/diffusion_pytorch_model.safetensors"])
def test_a_clone_without_git_lfs(original, folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert re.search(f"{name}: .*`git lfs pull`", refusal(original, folder))


def test_a_folder_near_the_checkpoint_leads_to_it(original, folder):
    snapshot = shutil.copytree(folder, folder.parent / "cached/snapshots/abc")
    for given, meant in [(folder / "vae", folder), (folder.parent / "cached", snapshot)]:
        assert f"there is one in `{meant}`" in refusal(original, given)


@pytest.mark.parametrize("model", ["z-image-turbo", "qwen-image"])
def test_text_files_as_windows_saves_them(original_for, model):
    original = original_for(model)
    with original.copy() as folder:
        template = json.loads((folder / "tokenizer/tokenizer_config.json").read_text())["chat_template"]
        (folder / "tokenizer/chat_template.jinja").write_text(template.replace("\\n", "\n"))
        for file in (file for file in folder.rglob("*") if file.suffix in {".json", ".txt", ".jinja"}):
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
        assert unchanged(original, folder) == ""
        (folder / "vae/config.json").write_text("{}", encoding="utf-16")
        assert "vae/config.json: this file is not UTF-8" in refusal(original, folder)


@pytest.mark.parametrize(
    ("files", "in_config"),
    [
        ({"chat_template.jinja": OWN_TEMPLATE}, None),
        ({"chat_template.jinja": BUSY_TEMPLATE}, None),
        ({"chat_template.jinja": "overruled", "additional_chat_templates/default.jinja": OWN_TEMPLATE}, None),
        ({}, [{"name": "tool_use", "template": "unused"}, {"name": "default", "template": OWN_TEMPLATE}]),
    ],
    ids=["file", "busy", "default among files", "default in a list"],
)
def test_the_tokenizers_own_chat_template(original, folder, files, in_config):
    (folder / "tokenizer/additional_chat_templates").mkdir()
    for name, template in files.items():
        (folder / "tokenizer" / name).write_text(template)
    if in_config:
        set_keys(folder / "tokenizer/tokenizer_config.json", chat_template=in_config)
    drawn(original, folder, "tokenizer", changed=True)


def test_a_chat_template_that_is_broken_or_absent(original, folder):
    (folder / "tokenizer/chat_template.jinja").write_text("{% if messages %}")
    assert "chat_template.jinja: cannot render" in refusal(original, folder)
    (folder / "tokenizer/chat_template.jinja").unlink()
    edit_json(folder / "tokenizer/tokenizer_config.json", lambda config: config.pop("chat_template"))
    assert "no default `chat_template`" in unchanged(original, folder)


def edit_tokenizer(folder, change):
    path = str(folder / "tokenizer/tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    change(tokenizer)
    tokenizer.save(path)


@pytest.mark.parametrize(("class_name", "changed"), [("Qwen2TokenizerFast", False), ("PreTrainedTokenizerFast", True)])
def test_the_tokenizers_class_decides_how_much_of_tokenizer_json_counts(original, folder, class_name, changed):
    set_keys(folder / "model_index.json", tokenizer=["transformers", class_name])
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()))
    edit_tokenizer(folder, lambda tokenizer: tokenizer.add_tokens(["<new>"]))
    drawn(original, folder, "tokenizer", changed=changed)


@pytest.mark.parametrize("direction", ["left", "right"])
def test_a_long_prompt_keeps_the_tokens_that_the_tokenizer_adds(original, folder, direction):
    def change(tokenizer):
        end = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
        tokenizer.post_processor = processors.TemplateProcessing(f"{end[0]} $A {end[0]}", special_tokens=[end])
        tokenizer.enable_truncation(20, direction=direction)
        tokenizer.enable_padding(length=700)

    edit_tokenizer(folder, change)
    drawn(original, folder, "tokenizer", changed=True, prompt=PROMPT * 30)


@pytest.mark.parametrize(
    ("name", "contents"),
    [("special_tokens_map.json", {"mask_token": {"content": "<new>"}}), ("added_tokens.json", {"<new>": 9999})],
)
@pytest.mark.parametrize("overruled", [True, False], ids=["overruled", "in use"])
def test_the_older_files_of_added_tokens(original, folder, name, contents, overruled):
    (folder / "tokenizer" / name).write_text(json.dumps(contents))
    if not overruled:
        edit_json(folder / "tokenizer/tokenizer_config.json", lambda config: config.pop("added_tokens_decoder"))
    drawn(original, folder, "tokenizer", changed=not overruled)


def test_a_vocabulary_that_overrules_vocab_json_is_refused(original, folder):
    (folder / "tokenizer/tokenizer.model").touch()
    unchanged(original, folder)
    (folder / "tokenizer/tokenizer.json").unlink()
    assert "tokenizer.model" in refusal(original, folder)
