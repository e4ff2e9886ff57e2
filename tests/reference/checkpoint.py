"""Write a checkpoint with random weights that is otherwise like a published one.

    python -m tests.reference.checkpoint /tmp/tiny --model z-image-turbo --tiny
    python -m tests.reference.checkpoint /dev/shm/turbo --model z-image-turbo --device cuda

The folders, shards, on-disk dtypes, config keys and tensor names are the published ones. With `--layout resaved`
they are those that `save_pretrained` writes under transformers 5.
"""

import argparse
import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import Tokenizer

from tests.reference.tokenizer import END_OF_TEXT, TURN_END, build_tokenizer, write_tokenizer
from tests.reference.weights import WeightSet, write_weights

CONFIGS = Path(__file__).parent / "models"
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PUBLISHED_DTYPES = {
    "z-image-turbo": {"transformer": "f32", "text_encoder": "bf16", "vae": "bf16"},
    "z-image": {"transformer": "bf16", "text_encoder": "bf16", "vae": "bf16"},
}
SHARD_BYTES = {"transformer": 10**10, "text_encoder": 4 * 10**9, "vae": 10**10}
TINY_SHARD_BYTES = {"transformer": 15 * 10**6, "text_encoder": 10**5, "vae": 10**10}
UNSHARDED = 50 * 10**9

# Awkward on purpose: an odd head count, a DiT wider than its 256 modulation inputs, grouped queries, and an encoder
# whose head size is not its width over its heads.
TINY: dict[str, dict[str, Any]] = {
    "transformer": {
        "dim": 288,
        "n_heads": 9,
        "n_kv_heads": 9,
        "n_layers": 3,
        "axes_dims": [8, 12, 12],
        "cap_feat_dim": 48,
    },
    "text_encoder": {
        "hidden_size": 48,
        "intermediate_size": 136,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_hidden_layers": 3,
        "max_window_layers": 3,
    },
    "vae": {"block_out_channels": [16, 32, 64, 64], "norm_num_groups": 4, "sample_size": 64},
}


@dataclass(frozen=True)
class Recipe:
    """Which checkpoint to write. Without a `dtype`, each part has its published one."""

    model: str = "z-image-turbo"
    tiny: bool = False
    dtype: str | None = None
    layout: str = "published"

    def dtype_of(self, part: str) -> torch.dtype:
        """Return the on-disk dtype of one folder's weights."""
        return DTYPES[self.dtype or PUBLISHED_DTYPES[self.model][part]]


def write_checkpoint(folder: Path, recipe: Recipe, device: str = "cpu") -> None:
    """Write the checkpoint into `folder`, which must be new or empty."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    tokenizer = build_tokenizer()
    configs = _configs(recipe, tokenizer)
    sets = [_weight_set(folder, part, configs, recipe) for part in SHARD_BYTES]
    needed, free = sum(weights.size for weights in sets), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(f"the checkpoint takes {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free")

    _write_json(folder / "model_index.json", configs["model_index"])
    _write_json(folder / "scheduler" / "scheduler_config.json", configs["scheduler"])
    for part in SHARD_BYTES:
        _write_json(folder / part / "config.json", configs[part])
    write_tokenizer(tokenizer, folder / "tokenizer")
    if recipe.layout == "resaved":
        _resave_text_configs(folder)
    write_weights(sets, device)


def _configs(recipe: Recipe, tokenizer: Tokenizer) -> dict[str, Any]:
    configs: dict[str, Any] = json.loads((CONFIGS / f"{recipe.model}.json").read_text())
    encoder = configs["text_encoder"]
    encoder["torch_dtype"] = str(recipe.dtype_of("text_encoder")).removeprefix("torch.")
    encoder["bos_token_id"] = tokenizer.token_to_id(END_OF_TEXT)
    encoder["eos_token_id"] = tokenizer.token_to_id(TURN_END)
    if recipe.tiny:
        encoder["vocab_size"] = (tokenizer.get_vocab_size() // 64 + 1) * 64  # the published table has spare rows too
        for part, changes in TINY.items():
            configs[part] |= changes
    return configs


def _weight_set(folder: Path, part: str, configs: dict[str, Any], recipe: Recipe) -> WeightSet:
    class_name = configs["model_index"][part][1]
    shard_bytes = (TINY_SHARD_BYTES if recipe.tiny else SHARD_BYTES)[part]
    with torch.device("meta"):
        if part == "text_encoder":
            model_class = getattr(transformers, class_name)
            model = model_class(model_class.config_class(**configs[part]))
            stem, prefix = "model", "model."
        else:
            model = getattr(diffusers, class_name).from_config(configs[part])
            stem, prefix = "diffusion_pytorch_model", ""
    if recipe.layout == "resaved":
        shard_bytes, prefix = UNSHARDED, ""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    return WeightSet(folder / part, stem, shapes, recipe.dtype_of(part), shard_bytes, prefix)


def _resave_text_configs(folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(folder / "text_encoder")
    config.architectures = ["Qwen3Model"]
    config.save_pretrained(folder / "text_encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    shutil.rmtree(folder / "tokenizer")
    tokenizer.save_pretrained(folder / "tokenizer")


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def main() -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--model", choices=PUBLISHED_DTYPES, default="z-image-turbo")
    parser.add_argument("--tiny", action="store_true", help="shrink the model to a few million parameters")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the values are drawn")
    parser.add_argument("--dtype", choices=DTYPES, help="of every shard (default: as published)")
    parser.add_argument("--layout", choices=["published", "resaved"], default="published")
    args = parser.parse_args()
    start = time.perf_counter()
    try:
        write_checkpoint(args.out, Recipe(args.model, args.tiny, args.dtype, args.layout), args.device)
    except OSError as error:
        raise SystemExit(f"error: {error}") from error
    size = sum(file.stat().st_size for file in args.out.rglob("*.safetensors"))
    print(f"Wrote {size / 1e9:.3g} GB to {args.out} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
