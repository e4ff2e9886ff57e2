"""A damaged checkpoint ends in one message that names the damage, never in a panic or a picture."""

import json
import re
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.process import draw, launch, receive
from tests.reference.client import Request, RequestError
from tests.reference.launcher import Launcher, LaunchError
from tests.replies import error_of, matches, order_together, pixels

PANIC_STATUS = 101
TENSORS = [
    ("transformer", "layers.1.feed_forward.w3.weight"),
    ("text_encoder", "model.layers.1.self_attn.k_proj.weight"),
    ("vae", "decoder.up_blocks.2.resnets.0.conv1.weight"),
]
PARTS = [part for part, _ in TENSORS]


@pytest.fixture
def folder(turbo_folder, tmp_path):
    """A copy of the tiny checkpoint to damage."""
    return shutil.copytree(turbo_folder, tmp_path / "model")


def shard_holding(part, tensor):
    return next(shard for shard in part.glob("*.safetensors") if tensor in load_file(shard))


def replace_tensor(part, name, change):
    """Rewrite one tensor in its shard. It is dropped if `change` returns `None`."""
    shard = shard_holding(part, name)
    tensors = {key: value.clone() for key, value in load_file(shard).items()}
    changed = change(tensors.pop(name))
    save_file(tensors if changed is None else tensors | {name: changed}, shard)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def only_message(failure):
    assert failure.status > 0
    assert failure.status != PANIC_STATUS
    assert "panicked" not in failure.stderr
    messages = [line for line in failure.stderr.splitlines() if line.startswith("error: ")]
    assert len(messages) == 1, failure.stderr
    return messages[0]


def refusal(folder, *flags):
    with pytest.raises(LaunchError) as failure, Launcher(folder).serve(*flags):
        pass
    return only_message(failure.value)


@pytest.mark.parametrize(("part", "tensor"), TENSORS, ids=PARTS)
def test_missing_shard(folder, part, tensor):
    shard = shard_holding(folder / part, tensor)
    shard.unlink()
    assert shard.name in refusal(folder)


@pytest.mark.parametrize("kept", [slice(0), slice(100), slice(-1)], ids=["empty", "in the header", "last byte"])
def test_cut_shard(folder, kept):
    part, tensor = TENSORS[0]
    shard = shard_holding(folder / part, tensor)
    shard.write_bytes(shard.read_bytes()[kept])
    assert shard.name in refusal(folder)


@pytest.mark.parametrize(("part", "tensor"), TENSORS, ids=PARTS)
def test_missing_tensor(folder, part, tensor):
    replace_tensor(folder / part, tensor, lambda _: None)
    for index in (folder / part).glob("*.index.json"):
        edit_json(index, lambda value: value["weight_map"].pop(tensor))
    assert tensor.removeprefix("model.") in refusal(folder)


def test_tensor_that_is_only_in_the_index(folder):
    part, tensor = TENSORS[0]
    replace_tensor(folder / part, tensor, lambda _: None)
    assert tensor in refusal(folder)


@pytest.mark.parametrize(("part", "tensor"), TENSORS, ids=PARTS)
def test_misshapen_tensor_of_the_right_size(folder, part, tensor):
    replace_tensor(folder / part, tensor, lambda weight: weight.transpose(0, 1).contiguous())
    assert tensor.removeprefix("model.") in refusal(folder)


def test_unsupported_architecture(folder):
    edit_json(folder / "model_index.json", lambda value: value.update(_class_name="StableDiffusionPipeline"))
    assert "StableDiffusionPipeline" in refusal(folder)


def test_a_model_too_large_for_the_device(configs_folder):
    width = 1024
    layers = psutil.virtual_memory().total // (4 * 6 * width**2)  # a layer has twice as many weights
    sizes = {"dim": width, "n_heads": width // 32, "n_kv_heads": width // 32, "n_layers": layers}
    edit_json(configs_folder / "transformer" / "config.json", lambda value: value.update(sizes))
    assert "the model is too large for the CPU: it needs" in refusal(configs_folder, "--load-format", "dummy")


def poison(weight):
    weight.view(-1)[0] = float("nan")
    return weight


def failure_to_draw(folder):
    """Return the message with which either the warm-up or the first request fails."""
    try:
        with Launcher(folder).serve() as client, pytest.raises(RequestError) as failure:
            client.generate(Request(steps=2))
    except LaunchError as error:
        return only_message(error)
    assert failure.value.status == 500
    return json.loads(failure.value.body)["error"]["message"]


@pytest.mark.parametrize("tensor", ["layers.1.attention.to_q.weight", "all_final_layer.2-1.linear.bias"])
def test_nan_in_the_latents_is_an_error(folder, tensor):
    replace_tensor(folder / "transformer", tensor, poison)
    assert re.search(r"NaN|finite", failure_to_draw(folder))


def test_nan_in_one_image_spares_those_that_share_its_passes(folder):
    """https://github.com/Tongyi-MAI/Z-Image/issues/14."""
    [token] = Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json")).encode("7").ids

    def poison_row(table):
        table[token] = float("nan")
        return table

    replace_tensor(folder / "text_encoder", "model.embed_tokens.weight", poison_row)
    with launch(folder) as server:
        alone = pixels(draw(server.port, num_inference_steps=6))
        sound, poisoned = order_together(server, {"num_inference_steps": 6}, {"prompt": "7"})
        assert "NaN" in error_of(receive(poisoned), 500)["message"]
        assert matches(pixels(receive(sound)), alone)
