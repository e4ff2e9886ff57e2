"""Single files of a published model's size, whose headers are written at once and whose values may follow."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import diffusers
import torch
import transformers

from tests.reference import gguf

Shape = Sequence[int]
TYPE_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1}


def create(path: Path, head: bytes, places: Mapping[str, slice]) -> None:
    """Make a file that starts with `head`. The rest reads as zeros, and takes no space until it is written."""
    path.write_bytes(head)
    os.truncate(path, max(place.stop for place in places.values()))


def safetensors_header(tensors: Mapping[str, tuple[str, Shape]]) -> tuple[bytes, dict[str, slice]]:
    """Return the start of a file with tensors of these types and shapes, and the place of each in the file."""
    offsets, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * TYPE_BYTES[dtype]
        offsets[name] = start, end
    listed = {
        name: {"dtype": dtype, "shape": list(shape), "data_offsets": offsets[name]}
        for name, (dtype, shape) in tensors.items()
    }
    text = json.dumps(listed).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return head, {name: slice(len(head) + start, len(head) + end) for name, (start, end) in offsets.items()}


def qwen_image_gguf(model: Path, kind: gguf.Kind) -> dict[str, tuple[gguf.Kind, Shape]]:
    """List the DiT of a Qwen-Image folder as a GGUF file has it, with the blocks' linear layers in `kind`."""
    network = diffusers.QwenImageTransformer2DModel
    with torch.device("meta"):
        tensors = network.from_config(network.load_config(model / "transformer")).state_dict()

    def kind_of(name: str, shape: Shape) -> gguf.Kind:
        if len(shape) == 1:
            return gguf.F32
        return kind if name.startswith("transformer_blocks.") and shape[1] % kind.values == 0 else gguf.BF16

    return {name: (kind_of(name, tensor.shape), tensor.shape) for name, tensor in tensors.items()}


def qwen_image_fp8_encoder(model: Path) -> dict[str, tuple[str, Shape]]:
    """List the text tower of a Qwen-Image folder as ComfyUI's scaled FP8 file has it."""
    config = transformers.AutoConfig.from_pretrained(model / "text_encoder").text_config
    with torch.device("meta"):
        tensors = transformers.Qwen2_5_VLTextModel(config).state_dict()
    listed: dict[str, tuple[str, Shape]] = {"scaled_fp8": ("F8_E4M3", [0])}
    for name, tensor in tensors.items():
        is_linear = name.endswith("_proj.weight")
        listed[f"model.{name}"] = "F8_E4M3" if is_linear else "BF16", tensor.shape
        if is_linear:
            listed[f"model.{name.removesuffix('weight')}scale_weight"] = "F32", []
    return listed
