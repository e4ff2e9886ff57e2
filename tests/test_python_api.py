"""The package `omni_launch` from python/, on the binary under test. test_wheel.py has it as it is installed."""

import asyncio
import io
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import fields, replace

import psutil
import pytest
from PIL import Image

from omni_launch import DiffusionParallelConfig, Omni, OmniError, OmniWarning
from omni_launch import OmniDiffusionSamplingParams as Params
from tests.process import TIMEOUT, eventually, is_gone
from tests.reference.client import Request
from tests.reference.launcher import BINARY, ROOT, Launcher
from tests.reference.photos import open_rgb, photo

SMALL = Params(width=48, height=32, num_inference_steps=2, seed=7)
REQUEST = Request("a red circle", 48, 32, seed=7, steps=2)
VARIABLES = {"OMNI_LAUNCH": str(BINARY.absolute()), "OMNI_DEVICE": "cpu", "PYTHONPATH": str(ROOT / "python")}


@pytest.fixture(scope="module", autouse=True)
def _use_the_binary_under_test():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def omni():
    with Omni(use_tqdm=False) as opened:
        yield opened


@pytest.fixture(scope="module")
def server():
    with Launcher("demo").serve() as client:
        yield client


def served(server, request):
    return [picture.pixels().tobytes() for picture in server.generate(request).pictures]


def pixels(output):
    return [image.tobytes() for image in output.images]


def descendants():
    return set(psutil.Process().children(recursive=True))


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("omni")}


@contextmanager
def interpreter(program):
    """Run a program as a terminal does, in a process group of its own."""
    imports = "import os, sys, time\nfrom omni_launch import Omni, OmniDiffusionSamplingParams as Params\n"
    line, pipe = [sys.executable, "-uc", imports + program], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_list_comes_back_in_order_as_the_server_draws_it(omni, server):
    prompts = [
        {"prompt": "a blue star", "steps": 6, "size": "32x48", "num_outputs_per_prompt": 2, "seed": -3},
        "a red circle",
        {"prompt": "a heart", "lora": "neon:0.5", "guidance_scale": 2, "negative_prompt": "red", "sampler": "unipc"},
    ]
    requests = [
        Request("a blue star", 32, 48, seed=-3, steps=6, n=2),
        REQUEST,
        replace(REQUEST, prompt="a heart", lora=(("neon", 0.5),), guidance=2, negative_prompt="red", sampler="unipc"),
    ]
    outputs = omni.generate(iter(prompts), SMALL)
    assert [pixels(output) for output in outputs] == [served(server, request) for request in requests]
    assert [output.prompt for output in outputs] == [request.prompt for request in requests]
    assert (outputs[0].seeds, outputs[0].computed_steps) == ([2**64 - 3, 2**64 - 2], [6, 6])
    assert [output.seeds for output in omni.generate(["a", "b"], [SMALL, replace(SMALL, seed=0)])] == [[7], [0]]
    assert omni.generate([]) == []


def test_the_parameters_have_every_field_of_a_request(omni):
    theirs = set(omni._connection.request_class.DESCRIPTOR.fields_by_name)  # noqa: SLF001
    assert {field.name for field in fields(Params)} ^ theirs == {"prompt", "num_outputs_per_prompt", "extra_args"}


def test_fields_that_are_not_plain_values_arrive(omni):
    previews, cache = [], {"max_warmup_steps": 1, "residual_diff_threshold": 0.99}
    params = Params(size="32x32", sigmas=(1, 0.9, 0.8, 0.7), cache_backend="cache_dit", cache_config=cache)
    params = replace(params, lora=[{"name": "neon"}], partial_images=2, extra_args={"output_format": "jpeg"}, seed=1)
    [output] = omni.generate("a", params, on_preview=lambda *given: previews.append(given))
    assert output.images[0].format == "JPEG"
    assert output.computed_steps[0] < 4
    assert [(index, image.format) for index, image in previews] == [(0, "JPEG")] * 2


def test_a_picture_is_the_same_as_an_image_a_path_or_bytes(omni, server, tmp_path):
    path, exif, mask = tmp_path / "turned.png", Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    open_rgb(photo(32, 48)).save(path, exif=exif)
    white = Image.new("1", (24, 32), 1).crop((0, 0, 48, 32))
    white.save(mask, "PNG")
    request = replace(REQUEST, images=(path.read_bytes(),), mask=mask.getvalue(), auto_size=True)
    given = [Image.open(path), path, str(path), [path.read_bytes()]]
    prompts = [{"prompt": REQUEST.prompt, "multi_modal_data": {"image": image}} for image in given]
    outputs = omni.generate(prompts, Params(num_inference_steps=2, seed=7, mask_image=white))
    assert [pixels(output) for output in outputs] == [served(server, request)] * 4
    [output] = omni.generate("a", replace(SMALL, image=Image.new("CMYK", (48, 32)), strength=0.5))
    assert output.computed_steps == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 11}, "`n` must be from 1 to 10, not 11"),
        ({"prompt": " "}, "`prompt` is required"),
        ({"lora": "none:such"}, "the adapter `none:such` is not offered here; use one of: neon"),
        ({"image": b"GIF89a"}, "`image` cannot be used"),
        ({"image": "missing.png"}, "`image` cannot be 'missing.png'"),
        ({"mask": b""}, "the file is empty"),
        ({"width": -1}, "`width` cannot be -1"),
        ({"seed": "7"}, "`seed` cannot be '7'"),
        ({"hieght": 32}, "`hieght` is not a field"),
        ({"steps": 2, "num_inference_steps": 3}, "given twice"),
    ],
    ids=str,
)
def test_a_mistake_is_named(omni, change, message):
    with pytest.raises(OmniError, match=re.escape(message)):
        omni.generate({"prompt": "a"} | change, SMALL)


def test_a_field_without_effect_is_a_warning(omni):
    with pytest.warns(OmniWarning) as caught:
        outputs = omni.generate(["a b c d e f"] * 2, replace(SMALL, output_compression=50, max_sequence_length=4))
    assert [str(warning.message)[:20] for warning in caught] == ["`output_compression`", "a prompt is longer t"]
    assert outputs[1].prompt_truncated


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantisation": "fp8"}, "the nearest flag is '--quantization'"),
        ({"model": "/no/such/folder"}, "/no/such/folder"),
        ({"default_sampling_params": {"size": "9000x9000"}}, "--default-sampling-params: `size` must"),
        ({"parallel_config": DiffusionParallelConfig(pipeline_parallel_size=2)}, "weights are split by -tp"),
        ({"parallel_config": {"ring_degree": 2}, "ring_degree": 3}, "disagrees"),
    ],
    ids=str,
)
def test_a_start_that_fails_says_why_and_leaves_nothing(flags, message):
    before = descendants()
    with pytest.raises(OmniError, match=re.escape(message)):
        Omni(**flags)
    assert descendants() == before


def test_a_server_that_exits_without_answering_ends_the_start(tmp_path, monkeypatch):
    """The port stays open and silent. Left to itself, gRPC would wait 20 s for a greeting."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address, script = f"127.0.0.1:{silent.getsockname()[1]}", tmp_path / "omni-launch"
        ports = "".join(f"echo Listening on {scheme}://{address}\n" for scheme in ("http", "grpc"))
        script.write_text(f"#!/bin/sh\n{ports}echo error: no such model >&2\nexit 1\n")
        script.chmod(0o755)
        monkeypatch.setenv("OMNI_LAUNCH", str(script))
        with ThreadPoolExecutor() as pool, pytest.raises(OmniError, match="no such model"):
            pool.submit(Omni).result(15)


def test_a_short_queue_loses_no_prompt_and_an_error_keeps_what_was_finished(speck_folder, caplog, capsys):
    caplog.set_level(logging.DEBUG, "omni_launch")
    params, before = Params(size="32x32", num_inference_steps=3), descendants()
    flags = {"max_queue": 1, "max_num_batched_tokens": 1, "api_key": ["one", "two"]}
    with ThreadPoolExecutor() as pool, Omni(speck_folder, **flags) as omni:
        [worker] = [process for process in descendants() - before if not process.children()]
        worker.suspend()
        drawing = pool.submit(omni.generate, [{"prompt": "a", "seed": seed} for seed in range(40)], params)
        eventually(lambda: "the queue is full" in caplog.text)
        worker.resume()
        assert [output.seeds for output in drawing.result(TIMEOUT)] == [[seed] for seed in range(40)]
        assert "40.0/40 prompts" in capsys.readouterr().err
        with pytest.raises(OmniError, match="`prompt` is required") as caught:
            omni.generate([*"a" * 30, "", "b"], params)
    assert (caught.value.index, caught.value.outputs[30:]) == (30, [None, None])
    assert {output.prompt for output in caught.value.outputs if output} == {"a"}


def test_a_whole_list_is_queued_while_nothing_is_drawn(speck_folder, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "omni_launch")
    monkeypatch.setenv("RUST_LOG", "info,omni_gateway=debug")
    before = descendants()
    with ThreadPoolExecutor() as pool, Omni(speck_folder, use_tqdm=False) as omni:
        [launcher] = [process for process in descendants() - before if process.children()]
        launcher.children()[0].suspend()
        drawing = pool.submit(omni.generate, ["a"] * 64, SMALL)
        eventually(lambda: sum(message.startswith("queued") for message in caplog.messages) == 64)
        launcher.kill()
        with pytest.raises(OmniError, match="omni-launch was ended by signal 9"):
            drawing.result(TIMEOUT)


def test_it_outlives_its_thread_and_works_in_an_event_loop_until_it_is_closed(speck_folder):
    before, threads = descendants(), own_threads()
    with ThreadPoolExecutor() as pool:
        omni = pool.submit(Omni, speck_folder, parallel_config=DiffusionParallelConfig(data_parallel_size=2)).result()

    async def cell():
        others = asyncio.gather(*(asyncio.to_thread(omni.generate, ["a", "b"], SMALL) for _ in range(2)))
        return [omni.generate(["a", "b"], SMALL), *await others]

    assert [len(outputs) for outputs in asyncio.run(cell())] == [2, 2, 2]
    started = descendants() - before
    assert len(started) == 3
    omni.close()
    assert all(map(is_gone, started))
    assert own_threads() == threads
    with pytest.raises(OmniError, match="closed"):
        omni.generate("a")
    with suppress(OmniError):
        Omni(speck_folder).generate(" ")
    assert descendants() == before


def test_ctrl_c_cancels_the_prompts_and_spares_the_server():
    program = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
omni = Omni(use_tqdm=False, scheduler="fifo")
endless = [{"prompt": "a", "steps": 4, "partial_images": 1}] + [{"prompt": "a", "steps": 200, "n": 10}] * 25
try:
    omni.generate(endless, Params(size="128x128"), on_preview=lambda *_: print("drawing"))
except KeyboardInterrupt:
    print(len(omni.generate("a", Params(size="32x32", num_inference_steps=1))))
    while True:
        time.sleep(0.1)
"""
    with interpreter(program) as process:
        assert process.stdout.readline() == "drawing\n"
        started = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "1\n"
        os.killpg(process.pid, signal.SIGINT)
        process.wait(TIMEOUT)
    assert [is_gone(process) for process in started] == [True, True]


def test_ctrl_c_as_the_server_is_spawned_leaves_no_process():
    program = """
import psutil, signal, subprocess; signal.signal(signal.SIGINT, signal.default_int_handler)
spawn = subprocess.Popen
subprocess.Popen = lambda *words, **options: (spawn(*words, **options), os.kill(os.getpid(), signal.SIGINT))[0]
try:
    Omni()
except KeyboardInterrupt:
    print(psutil.Process().children())
"""
    with interpreter(program) as process:
        assert process.stdout.readline() == "[]\n"


def test_a_killed_interpreter_leaves_no_process_though_a_fork_of_it_lives():
    program = """
omni = Omni(use_tqdm=False, ulysses_degree=2)
if os.fork():
    print("ready")
    time.sleep(600)
os.read(0, 1)
os._exit(0)
"""
    with interpreter(program) as process:
        assert process.stdout.readline() == "ready\n"
        [launcher] = [child for child in psutil.Process(process.pid).children() if child.children()]
        started = [launcher, *launcher.children()]
        process.kill()
        eventually(lambda: all(map(is_gone, started)))
    assert len(started) == 3


def test_the_benchmark_runs_and_can_fail(speck_folder):
    flags = f"--model {speck_folder} --device cpu --case 32:1 --prompts 4 --runs 1 --limit 1 -- --max-queue 2".split()
    line = [sys.executable, "-m", "bench.python_api", *flags]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert "times the server's own time, and the limit is 1.0" in done.stderr
    assert "ratio" in done.stdout


def test_an_image_carries_its_settings_on_request(omni):
    plain, marked = omni.generate(["a star", {"prompt": "a star", "embed_settings": True}], SMALL)
    assert "parameters" not in plain.images[0].info
    assert marked.images[0].info["parameters"].startswith("a star\nNegative prompt: \nSteps: 2, Seed: 7, ")
