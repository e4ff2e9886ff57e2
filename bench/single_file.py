"""Measure Qwen-Image from a GGUF DiT and a scaled FP8 text encoder under a cap, against bf16 with all weights resident.

    python -m bench.single_file
    python -m bench.single_file --type Q6_K --cap 23 --case 1024:20 --profile -- --quantization fp8

The two files are random, at full size, and written to /dev/shm: 19 GB with Q4_K. All other weights are made up by
`--load-format dummy`. The command fails if the driver's figure for the capped launch's memory passes the cap.
"""

import argparse
import math
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from bench.cases import Case, Requests
from bench.memory import gauge_for, watch_peak
from bench.models import SHARED_MEMORY, positive
from bench.omni import profile, time_once
from bench.tables import table
from tests.reference import gguf, large_files
from tests.reference.checkpoint import Recipe, write_checkpoint
from tests.reference.launcher import Launcher, parse_with_launcher_flags

# A tensor repeats a pattern of about this many values. It is prime, so that the rows of a matrix differ.
PERIOD = 1_000_003
FP8_DEVIATION = 64
WRITER_THREADS = 16
STREAMING = re.compile(r"streaming ([\d.]+) GiB")


def fill(path: Path, head: bytes, places: Mapping[str, slice], pattern_of: Callable[[str], gguf.Bytes]) -> None:
    """Write a file in which each tensor repeats its pattern."""
    large_files.create(path, head, places)
    data = np.memmap(path, dtype=np.uint8, mode="r+")

    def write(target: gguf.Bytes, pattern: gguf.Bytes) -> None:
        for start in range(0, len(target), len(pattern)):
            target[start : start + len(pattern)] = pattern[: len(target) - start]

    with ThreadPoolExecutor(WRITER_THREADS) as pool:
        for job in [pool.submit(write, data[place], pattern_of(name)) for name, place in places.items()]:
            job.result()


@cache
def normal(dtype: torch.dtype, mean: float, deviation: float) -> gguf.Bytes:
    """Return a pattern of normally distributed values."""
    values = torch.randn(PERIOD, generator=torch.Generator().manual_seed(0)) * deviation + mean
    return values.to(dtype).view(torch.uint8).numpy()


def unquantized(name: str, shape: large_files.Shape, dtype: torch.dtype) -> gguf.Bytes:
    """Return a pattern for a bias, a norm or a matrix, which keeps activations near unit size."""
    if len(shape) > 1:
        return normal(dtype, 0, 1 / math.sqrt(shape[1]))
    return normal(dtype, 0 if name.endswith(".bias") else 1, 0.1)


def write_dit(path: Path, model: Path, kind: gguf.Quantized) -> None:
    """Write the model's DiT as a GGUF file."""
    tensors = large_files.qwen_image_gguf(model, kind)

    @cache
    def blocks(inputs: int) -> gguf.Bytes:
        return kind.random(PERIOD // kind.values | 1, 1 / math.sqrt(inputs), np.random.default_rng(0)).ravel()

    def pattern_of(name: str) -> gguf.Bytes:
        own, shape = tensors[name]
        dtype = torch.float32 if own is gguf.F32 else torch.bfloat16
        return blocks(shape[1]) if own is kind else unquantized(name, shape, dtype)

    fill(path, *gguf.header(tensors, {"general.architecture": "qwen_image"}), pattern_of)


def write_encoder(path: Path, model: Path) -> None:
    """Write the model's text encoder as a scaled FP8 file."""
    tensors = large_files.qwen_image_fp8_encoder(model)

    def pattern_of(name: str) -> gguf.Bytes:
        dtype, shape = tensors[name]
        if name.endswith(".scale_weight"):
            _, (_, inputs) = tensors[name.replace("scale_weight", "weight")]
            return normal(torch.float32, 1 / FP8_DEVIATION / math.sqrt(inputs), 0)
        if dtype == "F8_E4M3":
            return normal(torch.float8_e4m3fn, 0, FP8_DEVIATION)
        return unquantized(name, shape, torch.bfloat16)

    fill(path, *large_files.safetensors_header(tensors), pattern_of)


def measure(launcher: Launcher, case: Case, runs: int) -> tuple[float, float, list[str]]:
    """Time `case` after a short warm-up. Return its seconds, the peak GiB, and the other cells of its row."""
    requests, launched = Requests(), time.perf_counter()
    with watch_peak(gauge_for(launcher.device)) as peak, launcher.serve() as server:
        ready = time.perf_counter() - launched
        server.generate(requests.one(replace(case, steps=2)))
        seconds = statistics.median(time_once(server, [requests.one(case)])[0][0] for _ in range(runs))
        streamed = STREAMING.search(server.run.stderr.read_text())
        return seconds, peak() / 2**30, [f"{ready:.1f}", streamed[1] if streamed else "0"]


def compare(resident: Launcher, from_files: Launcher, case: Case, runs: int) -> float:
    """Print a table of both launches, and return the peak GiB of the second."""
    rows = [["weights", "ready s", "streamed GiB", "peak GiB", "seconds", "over resident"]]
    times = []
    try:
        for name, launcher in {"bf16, resident": resident, "single files, capped": from_files}.items():
            seconds, peak, cells = measure(launcher, case, runs)
            times.append(seconds)
            rows.append([name, *cells, f"{peak:.2f}", f"{seconds:.3f}", f"{seconds / times[0]:.3f}"])
    finally:
        print(table(rows), flush=True)
    return peak


def main() -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(
        "python -m bench.single_file", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--type", choices=gguf.QUANTIZED, default="Q4_K", help="of the DiT's blocks")
    parser.add_argument("--cap", type=float, default=15, metavar="GIB")
    parser.add_argument("--case", type=Case.parse, default=Case(1024, 50), help="SIDE:STEPS; default: 1024:50")
    parser.add_argument("--runs", type=positive, default=1, help="how many timed runs to take the median of")
    parser.add_argument("--profile", action="store_true", help="also list the capped launch's slowest kernels")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU gets a tiny model")
    args = parse_with_launcher_flags(parser, None)
    with tempfile.TemporaryDirectory(prefix="omni-bench-", dir=SHARED_MEMORY) as folder:
        start = time.perf_counter()
        model, dit, encoder = (Path(folder, name) for name in ("model", "dit.gguf", "encoder.safetensors"))
        write_checkpoint(model, Recipe("qwen-image", tiny=args.device == "cpu"), device=None)
        write_dit(dit, model, gguf.QUANTIZED[args.type])
        write_encoder(encoder, model)
        sizes = " and ".join(f"{file.stat().st_size / 1e9:.3g}" for file in (dit, encoder))
        print(f"Wrote {sizes} GB in {time.perf_counter() - start:.1f} s", flush=True)

        resident = Launcher(model, args.device, ["--load-format=dummy"], args.binary, args.timeout)
        files = [f"--transformer={dit}", f"--text-encoder={encoder}", f"--max-gpu-memory={args.cap}"]
        from_files = replace(resident, flags=[*resident.flags, *files, *args.flags])
        peak = compare(resident, from_files, args.case, args.runs)
        for case, kernels in profile(from_files, [args.case]).items() if args.profile else ():
            rows = [[kernel.name, str(kernel.calls), f"{kernel.seconds:.4f}"] for kernel in kernels[:12]]
            print(table([[f"kernels of {case}", "calls", "seconds"], *rows]))
    if peak > args.cap:
        raise SystemExit(f"With a cap of {args.cap} GiB it held {peak:.2f} GiB.")


if __name__ == "__main__":
    main()
