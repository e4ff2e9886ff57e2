"""Starting on a GPU, and `doctor`, on pretended machines whose driver or libraries are old, mixed or missing."""

import json
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.batching import generate_together
from tests.caching import cached
from tests.cuda.machine import DRIVER_550, DRIVER_580, TIMEOUT, Machine
from tests.edits import PLAIN, STARTS, referring_to
from tests.process import workers_of
from tests.reference.adapters import ATTENTION_AND_MLPS, AdapterRecipe, write_adapter
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.client import Request
from tests.reference.launcher import ROOT, Launcher
from tests.test_families import TABLE

pytestmark = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="the system may have CUDA's libraries")

H100, B200 = 90, 100


def enter(machine, monkeypatch):
    """Have the commands that a test starts run on `machine`."""
    for name, value in machine.variables().items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """It starts with any kernels for Hopper that `tests/prepare.sh` compiled, whose names hash their source."""
    folder, usual = tmp_path_factory.mktemp("cache"), Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for kernel in usual.glob("omni/kernels/nvrtc-13*/sm_90a-*"):
        copy = folder / kernel.relative_to(usual)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(kernel, copy)
    return folder


@pytest.fixture
def hopper(tmp_path, cache):
    """An H100 with the NVRTC that torch brings, a stand-in for cuBLASLt, and no cuDNN."""
    machine = Machine(tmp_path, cache=cache)
    machine.add_driver(DRIVER_580, H100)
    machine.add_library("libcublasLt.so.13", 13_01_00)
    for file in Path(sys.prefix).glob("lib/python3*/site-packages/nvidia/cu13/lib/libnvrtc*"):
        (tmp_path / "lib" / file.name).symlink_to(file)
    return machine


@pytest.fixture
def b200(tmp_path):
    """A GPU that needs cuDNN, with stand-ins for all the libraries of CUDA 12."""
    machine = Machine(tmp_path)
    machine.add_driver(DRIVER_550, B200)
    machine.add_library("libnvrtc.so.12", 12_09_00)
    machine.add_library("libcublasLt.so.12", 12_09_00)
    machine.add_library("libcudnn.so.9", 9_19_00)
    return machine


def refusal(machine):
    """Return why `generate` fails, which `doctor` must call a problem too."""
    done, report = machine.generate(), machine.doctor()
    assert (done.returncode, report.returncode) == (1, 1), done.stderr + report.stdout
    assert "panicked" not in done.stderr + report.stderr
    assert "PROBLEM" in report.stdout
    return done.stderr.splitlines()[-1]


def test_hopper_starts_without_cudnn(hopper):
    done, report = hopper.generate(), hopper.doctor()
    assert (done.returncode, report.returncode) == (0, 0), done.stderr + report.stdout
    assert re.search(r"ok +cuDNN +none, and no GPU here needs it", report.stdout)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.model)
def test_every_family_passes_the_checks_before_each_kernel(hopper, row, tmp_path, monkeypatch):
    """The CPU takes operands of any precision, stride and alignment, and the CUDA backend does not."""
    model, adapter = tmp_path / "model", tmp_path / "adapters" / "style.safetensors"
    write_checkpoint(model, replace(row.recipe, real_heads=True), device=None)
    adapter.parent.mkdir()
    write_adapter(adapter, model, AdapterRecipe())
    enter(hopper, monkeypatch)

    [plain] = row.fit(PLAIN)
    requests = [
        *(referring_to(*row.references) if row.references else STARTS),
        cached(
            replace(plain, steps=6), "cache_dit", residual_diff_threshold=1, max_warmup_steps=2, enable_taylorseer=True
        ),
        cached(replace(plain, steps=3), "tea_cache"),
        replace(plain, steps=4, sampler="unipc", lora=(("style", 1.0),)),
    ]
    launcher = Launcher(model, "cuda", ["--load-format=dummy", f"--lora-dir={adapter.parent}"], timeout=TIMEOUT)
    for flags in [
        "",
        "-q fp8 --quantize-text --quantize-attention",
        "-q int8 --quantize-text --quantize-attention --usp 2 --ring 2 -tp 2 --emulate-links",
        "-q fp8 --usp 3 -tp 2 --chunk-tokens 2 --emulate-links",
    ]:
        with launcher.serve(*flags.split()) as server:
            generate_together(server, requests)


def test_passes_that_fill_a_hopper_find_its_fused_kernels(hopper, tmp_path, monkeypatch):
    """Only a layer at its real width has enough tiles for them."""
    model, adapter, profile = tmp_path / "model", tmp_path / "adapters" / "style.safetensors", tmp_path / "profile"
    write_checkpoint(model, Recipe("qwen-image", dit_layers=2, text_layers=1), device=None)
    adapter.parent.mkdir()
    write_adapter(adapter, model, AdapterRecipe(layers=ATTENTION_AND_MLPS))
    enter(hopper, monkeypatch)

    plain = Request(width=1024, height=1024, steps=1, true_cfg_scale=4.0)
    flags = ["--load-format=dummy", f"--lora-dir={adapter.parent}", f"--profile={profile}"]
    for precision, kernels in [([], {"rope", "gelu"}), (["-q", "fp8"], {"rope"})]:
        with Launcher(model, "cuda", flags, timeout=TIMEOUT).serve(*precision) as server:
            for lora, prefix in [((), ""), ((("style", 1.0),), "updated_")]:
                server.generate(replace(plain, lora=lora))
                names = {row["name"].split()[0] for row in json.loads(profile.read_text())}
                assert {prefix + kernel for kernel in kernels} <= names


def test_a_ranks_quarter_of_an_image_finds_the_norming_gemm(hopper, tmp_path, monkeypatch):
    """The first sublayer may not add to the stream in place, so two blocks have three that can."""
    model, profile = tmp_path / "model", tmp_path / "profile.json"
    write_checkpoint(model, Recipe("qwen-image", dit_layers=2, text_layers=1), device=None)
    enter(hopper, monkeypatch)
    launcher = Launcher(model, "cuda", ["--load-format=dummy", f"--profile={profile}"], timeout=TIMEOUT)
    with launcher.serve("--usp=4", "--emulate-links") as server:
        server.generate(Request(width=1024, height=1024, steps=1, true_cfg_scale=1.0))
    calls = {row["name"]: row["calls"] for row in json.loads(profile.read_text()) if "norming" in row["name"]}
    assert calls == {"norming gemm 1024 x 3072 -> 3072": 1, "norming gemm 1024 x 12288 -> 3072": 2}


@pytest.mark.parametrize("flags", [[], ["--quantization=int8"]], ids=["bf16", "int8"])
def test_batch_invariant_routes_find_their_kernels(hopper, checkpoint_for, flags):
    done = hopper.generate(
        f"--model={checkpoint_for(Recipe('flux2-klein-4b', tiny=True))}", "--batch-invariant", *flags
    )
    assert done.returncode == 0, done.stderr


def test_a_gpu_without_virtual_memory_management_gets_plain_allocations(hopper):
    hopper.add_driver(DRIVER_580, H100, maps_memory=False)
    done = hopper.generate()
    assert done.returncode == 0, done.stderr
    assert "the GPU has no virtual memory management" in done.stderr


@pytest.mark.parametrize("file", ["libcuda.so", "libcuda.so.1"])
def test_the_real_driver_is_preferred_to_the_toolkits_stub(hopper, file):
    hopper.add_stub(file)
    for done in (hopper.generate(), hopper.doctor()):
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_stub_alone_is_named(b200):
    (b200.folder / "lib" / "libcuda.so.1").unlink()
    b200.add_stub("libcuda.so.1")
    assert f"{b200.folder}/stubs/libcuda.so.1 is the CUDA toolkit's stub" in refusal(b200)


def test_a_driver_before_550_is_refused(b200):
    b200.add_driver(12020, B200)
    assert "the NVIDIA driver supports only CUDA 12.2: install driver 550 or later" in refusal(b200)


def test_cuda_13s_libraries_are_not_loaded_on_driver_550(hopper):
    hopper.add_driver(DRIVER_550, H100)
    assert re.search(r"need driver 580\): run `pip install 'nvidia-cuda-nvrtc-cu12==", refusal(hopper))


def test_a_gpu_that_needs_cudnn_is_refused_without_it(b200):
    (b200.folder / "lib" / "libcudnn.so.9").unlink()
    assert "cuDNN (libcudnn.so.9) for CUDA 12 was not found: run `pip install 'nvidia-cudnn-cu12==" in refusal(b200)


def test_a_cudnn_for_the_other_cuda_is_refused_before_it_is_used(b200):
    [real] = Path(sys.prefix).glob("lib/python3*/site-packages/nvidia/cudnn/lib/libcudnn.so.9")
    (b200.folder / "lib" / real.name).unlink()
    (b200.folder / "lib" / real.name).symlink_to(real)
    assert re.search(r"is for CUDA 13, and the other libraries are for CUDA 12: .*'nvidia-cudnn-cu12==", refusal(b200))


@pytest.mark.parametrize(
    ("file", "version", "named"),
    [
        ("libnvrtc.so.12", 12_01_00, "is 12.1, older than 12.4: .*'nvidia-cuda-nvrtc-cu12=="),
        ("libcublasLt.so.12", 12_01_03, "is 12.1.3, older than 12.4.0: .*'nvidia-cublas-cu12=="),
        ("libcudnn.so.9", 9_10_02, "is 9.10.2, older than 9.*: .*'nvidia-cudnn-cu12=="),
    ],
)
def test_an_old_library_is_named_with_its_wheel(b200, file, version, named):
    b200.add_library(file, version)
    assert re.search(named, refusal(b200))


def test_an_old_nccl_rules_out_only_several_gpus(b200):
    b200.add_library("libnccl.so.2", 2_18_01)
    report = b200.doctor()
    assert report.returncode == 0
    assert re.search(r"NCCL +none, so a model cannot span several GPUs: .* is 2.18.1, older than 2.20.5", report.stdout)


def test_a_layout_left_to_omni_does_without_a_missing_nccl(hopper):
    done = hopper.generate("--num-gpus=2", "--share-gpu")
    assert done.returncode == 0, done.stderr
    assert "--num-gpus 2 runs as -dp 2, since every other layout needs NCCL" in done.stderr
    stated = hopper.generate("--usp=2", "--share-gpu")
    assert stated.returncode == 1
    assert "NCCL" in stated.stderr.splitlines()[-1]


@pytest.mark.parametrize(("version", "is_told"), [(2_28_09, True), (2_29_07, False)])
def test_ranks_get_nccls_variables_unless_they_are_set(hopper, checkpoint_for, monkeypatch, version, is_told):
    hopper.add_library("libnccl.so.2", version)
    enter(hopper, monkeypatch)
    monkeypatch.setenv("NCCL_MAX_CTAS", "8")
    launcher = Launcher(checkpoint_for(Recipe("flux2-klein-4b", tiny=True)), "cuda", timeout=TIMEOUT)
    with launcher.serve("--usp=2", "--share-gpu", "--link-speed=300") as server:
        ranks = [rank.environ() for rank in workers_of(psutil.Process(server.run.process.pid)).values()]
        assert ("2.29.7 and later" in server.run.stderr.read_text()) == is_told
    names = ["NCCL_NVLS_ENABLE", "NCCL_CGA_CLUSTER_SIZE", "NCCL_MAX_CTAS", "NCCL_SOCKET_NTHREADS"]
    assert [[own.get(name) for name in names] for own in ranks] == [["0", "0", "8", None]] * 2


def test_a_library_that_was_cut_short_is_named(b200):
    (b200.folder / "lib" / "libcublasLt.so.12").write_bytes(b"")
    assert "libcublasLt.so.12) cannot be loaded: run `pip install --force-reinstall" in refusal(b200)


@pytest.mark.parametrize(
    ("driver", "capability", "wheels"),
    [
        (DRIVER_550, H100, ["cuda-nvrtc-cu12", "cublas-cu12"]),
        (DRIVER_580, H100, ["cuda-nvrtc", "cublas"]),
        (DRIVER_550, B200, ["cuda-nvrtc-cu12", "cublas-cu12", "cudnn-cu12"]),
        (DRIVER_580, B200, ["cuda-nvrtc", "cublas", "cudnn-cu13"]),
    ],
)
def test_doctor_prints_the_install_line_that_the_manual_gives_for_the_driver(driver, capability, wheels, tmp_path):
    machine = Machine(tmp_path)
    machine.add_driver(driver, capability)
    report = machine.doctor()
    line = report.stdout.splitlines()[-1]
    assert (report.returncode, re.findall(r" 'nvidia-([\w-]+)==[\d.]+\*'", line)) == (1, wheels)
    manual = (ROOT / "docs" / "installation.md").read_text(encoding="utf-8")
    assert [requirement for requirement in re.findall(r"'(.+?)'", line) if requirement not in manual] == []
    if capability == H100:
        assert line in (ROOT / "README.md").read_text(encoding="utf-8")
