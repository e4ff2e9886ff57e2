"""The `vllm serve --omni` lines of vLLM-Omni's guides and recipes start, or docs/migration.md says why they cannot.

Each runs on a small checkpoint of its model's family. Lines that differ only in their address, or in the model of a
family, stand here once.
"""

import json
import shlex

import pytest
from safetensors.torch import load_file

from tests.process import get, launch
from tests.reference.adapters import AdapterRecipe, write_adapter
from tests.reference.checkpoint import Recipe
from tests.reference.launcher import ROOT
from tests.single_files import mixed_gguf

MANUAL = (ROOT / "docs" / "migration.md").read_text()
REFUSALS = MANUAL[MANUAL.index("These stop the launch") :]
Z_IMAGE, QWEN, EDIT = "z-image-turbo", "qwen-image", "qwen-image-edit-2511"
FLUX, KLEIN = "flux1-dev", "flux2-klein-4b"
ONE = "one rank"

LINES = [
    # Examples and recipes
    (QWEN, "--uvicorn-log-level debug", ONE),
    (EDIT, "--vae-use-slicing --vae-use-tiling", "--vae-use-tiling"),
    (EDIT, "--tensor-parallel-size 2", "-tp 2"),
    (Z_IMAGE, "--quantization fp8 --cache-backend tea_cache", ONE),
    (FLUX, "--quantization fp8 --tensor-parallel-size 2", "-tp 2"),
    # Parallelism
    (QWEN, "--usp 2", "--usp 2"),
    (QWEN, "--ring 2", "--ring 2"),
    (QWEN, "--usp 2 --ring 2", "--usp 2 --ring 2"),
    (QWEN, "--usp 2 --allgather-degree 2", "--usp 2 --ring 2"),
    (QWEN, "--ulysses-degree 2 --ulysses-a2a-permute", "--usp 2"),
    (Z_IMAGE, "--usp 4 --ulysses-mode advanced_uaa", "--usp 4"),
    (QWEN, "--tensor-parallel-size 2", "-tp 2"),
    (Z_IMAGE, "--tensor-parallel-size 2 --vae-patch-parallel-size 2 --vae-use-tiling", "-tp 2 --vae-use-tiling"),
    (EDIT, "--cfg-parallel-size 2", "--cfg-parallel-size 2"),
    (Z_IMAGE, "--quantization fp8 --use-hsdp --hsdp-shard-size 2", "-tp 2"),
    (QWEN, "--use-hsdp --usp 4", "--usp 4"),
    (QWEN, "--use-hsdp -tp 2", "-tp 2"),
    # Step caches, alone and with parallelism
    (QWEN, "--cache-backend cache_dit", ONE),
    (
        QWEN,
        """--cache-backend cache_dit --cache-config '{"Fn_compute_blocks": 1, "residual_diff_threshold": 0.12}'""",
        ONE,
    ),
    (QWEN, """--cache-backend tea_cache --cache-config '{"rel_l1_thresh": 0.2}' --usp 2""", "--usp 2"),
    (
        QWEN,
        """--cache-backend cache_dit --cache-config '{"Fn_compute_blocks": 1, "max_warmup_steps": 8}' --ring 2""",
        "--ring 2",
    ),
    (EDIT, "--cache-backend cache_dit --cfg-parallel-size 2 --usp 2", "--cfg-parallel-size 2 --usp 2"),
    (QWEN, "--cache-backend cache_dit --usp 2 --ring 2", "--usp 2 --ring 2"),
    # Batching, compilation, attention and loading
    (QWEN, "--max-num-seqs 4 --request-batch-max-wait-ms 20", ONE),
    (QWEN, "--step-execution --max-num-seqs 8", ONE),
    (QWEN, "--no-diffusion-compile-dynamic", ONE),
    (QWEN, "--disable-multithread-weight-load", ONE),
    (QWEN, "--enable-diffusion-pipeline-profiler", ONE),
    (QWEN, "--diffusion-attention-backend FLASH_ATTN", ONE),
    (
        QWEN,
        (
            "--diffusion-attention-config.default.backend FLASH_ATTN "
            "--diffusion-attention-config.per_role.cross.backend TORCH_SDPA"
        ),
        ONE,
    ),
    (QWEN, """--diffusion-attention-config '{"default":{"backend":"FLASH_ATTN"}}'""", ONE),
    # Offloading
    (QWEN, """--diffusion-offload-config '{"mode":"layer","components":["dit","text_encoder"]}' --usp 4""", "--usp 4"),
    (
        KLEIN,
        (
            "--enable-distributed-layerwise-offload --dlo-no-use-allgather "
            "--host-weight-runtime-mode preferred --host-weight-runtime-root hwr"
        ),
        ONE,
    ),
    # Quantisation and adapters
    (QWEN, "--quantization fp8", ONE),
    (QWEN, "--quantization int8", ONE),
    (QWEN, """--diffusion-load-format diffusers --quantization-config '{"method": "fp8"}'""", ONE),
    (QWEN, """--diffusion-quantization-config '{"method": "fp8", "ignored_layers": ["img_mlp"]}'""", ONE),
    (QWEN, """--diffusion-quantization-config '{"method":"gguf","gguf_model":"FILES/dit.gguf"}'""", ONE),
    (QWEN, "--lora-backend distill --lora-path FILES/lightning.safetensors", ONE),
]


@pytest.fixture(scope="module")
def folder_for(original_for, checkpoint_for):
    """A function from a model's name to a small checkpoint of it, with heads enough for `-tp 2`."""

    def folder(model):
        return original_for(model).folder if model in {Z_IMAGE, QWEN} else checkpoint_for(Recipe(model, tiny=True))

    return folder


@pytest.fixture(scope="module")
def files(folder_for, tmp_path_factory):
    """The files that lines name, for Qwen-Image."""
    folder, model = tmp_path_factory.mktemp("files"), folder_for(QWEN)
    write_adapter(folder / "lightning.safetensors", model, AdapterRecipe())
    shards = sorted(model.glob("transformer/*.safetensors"))
    mixed_gguf({name: tensor for shard in shards for name, tensor in load_file(shard).items()}).write(folder / "dit")
    return folder


@pytest.mark.parametrize(("model", "flags", "layout"), LINES)
def test_a_line_starts(folder_for, files, model, flags, layout):
    words = [word.replace("FILES", str(files)) for word in shlex.split(flags)]
    with launch("serve", folder_for(model), "--omni", *words) as server:
        server.await_health()
        assert get(server.port, "/v1/status").json()["model"]["layout"] == layout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--quantization bitsandbytes", "bitsandbytes"),
        ("--diffusion-kv-cache-dtype fp8", "--quantize-attention"),
        ("--model-class-name Flux2KleinPipeline", "--model-class-name"),
        ("--watermark-config {}", "--watermark-config"),
    ],
)
def test_a_line_that_cannot_start_is_in_the_manual(speck_folder, flags, cause):
    with launch("serve", speck_folder, "--omni", *flags.split()) as server:
        assert cause in server.error()
    assert f"`{cause}`" in REFUSALS


def test_a_checkpoint_that_modelopt_quantised_is_in_the_manual(configs_folder):
    config = configs_folder / "transformer" / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "modelopt"}})
    )
    flags = ["--trust-remote-code", "--tensor-parallel-size", 2, "--linear-backend", "cutlass", "--force-cutlass-fp8"]
    with launch("serve", configs_folder, "--omni", *flags) as server:
        assert "`quantization_config`" in server.error()
    assert "`quantization_config`" in REFUSALS


def test_a_line_for_sglang_starts(folder_for):
    folder = folder_for(Z_IMAGE)
    flags = "--num-gpus 4 --tp-size 2 --sp-degree 2 --dit-cpu-offload false --enable-torch-compile --trust-remote-code"
    with launch("serve", "--model-path", folder, *flags.split()) as server:
        server.await_health()
        assert get(server.port, "/v1/status").json()["model"]["layout"] == "--usp 2 -tp 2"
        assert get(server.port, "/v1/models").json()["data"][0]["root"] == str(folder)
        assert "--sp-degree 2 runs as --usp 2" in server.stderr
