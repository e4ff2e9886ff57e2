"""Measure Omni beside diffusers (bench/peer.py) on this machine, one after the other.

    python -m bench
    python -m bench --model /dev/shm/turbo --cases 1024:9 512:9x8 --variants eager compiled -- FLAGS_FOR_OMNI_LAUNCH

A case is SIDE:STEPS, or SIDE:STEPSxN for N requests at once, timed until the last is answered. A figure is the median
of 5 runs after a warm-up. Omni is timed from sending the HTTP request to holding the PNG, with a new prompt each time.
The peer pays for neither HTTP nor PNG, and draws N pictures as one batch.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench import omni, tables
from bench.cases import Case
from tests.reference.client import RequestError
from tests.reference.launcher import ROOT, Launcher, LaunchError, parse_with_launcher_flags

RUNS = 5
CHECKPOINT_BYTES = 34 * 10**9
SHARED_MEMORY = Path("/dev/shm")
SUBPROCESS_SECONDS = 3600
PEER_CONFIGS = {
    "model_index": "model_index.json",
    "transformer": "transformer/config.json",
    "text_encoder": "text_encoder/config.json",
    "vae": "vae/config.json",
    "scheduler": "scheduler/scheduler_config.json",
}


def _run_module(module: str, *arguments: str) -> str:
    """Run Python code that uses the GPU in a process of its own, so that none of it is left there afterwards."""
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=SUBPROCESS_SECONDS
    ).stdout


@contextmanager
def _checkpoint(model: Path | None, device: str) -> Iterator[Path]:
    if model:
        yield model
        return
    fits_in_memory = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > CHECKPOINT_BYTES
    with tempfile.TemporaryDirectory(prefix="omni-bench-", dir=SHARED_MEMORY if fits_in_memory else None) as folder:
        print(_run_module("tests.reference.checkpoint", folder, "--device", device), flush=True)
        yield Path(folder)


def _measure_peer(model: Path, variants: list[str], cases: list[Case]) -> dict[str, dict[str, float]]:
    """Return the peer's seconds by variant and case, on a model with this checkpoint's dimensions."""
    with tempfile.TemporaryDirectory(prefix="omni-peer-") as folder:
        config = Path(folder, "config.json")
        parts = {part: json.loads((model / file).read_text()) for part, file in PEER_CONFIGS.items()}
        config.write_text(json.dumps(parts))
        flags = ["--variants", *variants, "--cases", *map(str, cases), "--runs", str(RUNS)]
        output = _run_module("bench.peer", str(config), *flags)
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('{"variant"')]
    return {variant: {row["case"]: row["seconds"] for row in rows if row["variant"] == variant} for variant in variants}


def _benchmark(model: Path, args: argparse.Namespace, results: dict[str, Any]) -> None:
    """Print each part and add it to `results` as it ends, so that a late failure loses nothing."""
    launcher = Launcher(model, args.device, args.flags, args.binary, args.timeout)
    ours = omni.measure(launcher, args.cases, RUNS)
    results["omni"] = asdict(ours)
    print(tables.timing_table(ours), flush=True)
    if not args.no_profile:
        profiles = omni.profile(launcher, args.cases)
        results["kernels"] = {case: [asdict(kernel) for kernel in kernels] for case, kernels in profiles.items()}
        for case, kernels in profiles.items():
            if kernels:
                print(tables.kernel_table(case, kernels), flush=True)
    if not args.no_peer:
        peer = results["peer"] = _measure_peer(model, args.variants, args.cases)
        results["ratios"] = {
            variant: {case: ours.cases[case].seconds / seconds for case, seconds in cases.items()}
            for variant, cases in peer.items()
        }
        print(tables.peer_table(ours, peer), flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, help="a folder (default: a temporary random Z-Image-Turbo of 33 GB)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the peer runs only on cuda")
    parser.add_argument("--cases", nargs="+", type=Case.parse, default=[Case(1024, 9), Case(512, 9), Case(512, 9, 8)])
    parser.add_argument("--variants", nargs="+", choices=["eager", "compiled", "fp8"], default=["compiled"])
    parser.add_argument("--no-peer", action="store_true", help="measure Omni alone")
    parser.add_argument("--no-profile", action="store_true", help="skip the second launch, which times each kernel")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parse_with_launcher_flags(parser, None)
    if args.device == "cpu" and not args.model:
        parser.error("--device cpu needs --model: `python -m tests.reference.checkpoint FOLDER --tiny` writes one")
    if not args.binary.is_file():
        parser.error(f"{args.binary} is missing: run `cargo build --release`, or give --binary")
    args.no_peer |= args.device == "cpu"
    return args


def main() -> None:
    """Run the command line."""
    args = _parse()
    results: dict[str, Any] = {}
    try:
        with _checkpoint(args.model, args.device) as model:
            _benchmark(model, args, results)
    except (LaunchError, RequestError, OSError, subprocess.SubprocessError) as error:
        raise SystemExit("".join(traceback.format_exception_only(error))) from error
    finally:
        if args.json and results:
            args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
