"""Check that sharing a pass leaves every pixel of a picture as it is, and exit with 1 if it does not.

    python -m tests.invariance /tmp/turbo --device cuda
    python -m tests.invariance /tmp/turbo --device cuda -- -q fp8 --usp 2 --share-gpu --vae-patch-parallel-size 1

Requests of random sizes, prompts, steps, adapters and step caches are first drawn alone, and then in random mixes. The
model is a checkpoint's folder. Its DiT needs at least two blocks, so that a step cache can skip one. Dummy weights will
not do, since their pictures hide what the DiT computes. The server has `--batch-invariant`. To see what changes without
it, pass `--batch-invariant=false` after the `--`.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.batching import generate_together
from tests.caching import cached
from tests.reference.adapters import AdapterRecipe, write_adapter
from tests.reference.client import Pixels, Request
from tests.reference.launcher import Launcher, Server, parse_with_launcher_flags

ADAPTER_RANKS = {"small": 4, "large": 32}
WORDS = ("a", "red", "kettle", "on", "wooden", "table", "in", "soft", "morning", "light")
MOST_IN_A_MIX = 5
MIXES_A_REPORT = 25


def random_request(rng: random.Random, longest_side: int) -> Request:
    """Return a request with guidance a third of the time, adapters half of the time, and now and then a step cache."""
    width, height = (16 * rng.randint(1, longest_side // 16) for _ in range(2))
    guided = rng.random() < 1 / 3
    request = Request(
        " ".join(rng.choices(WORDS, k=rng.choice([1, 7, 40, 150]))),
        width,
        height,
        seed=rng.getrandbits(32),
        steps=rng.randint(2, 3),
        guidance=3.0 if guided else 0.0,
        true_cfg_scale=3.0 if guided else 1.0,
        negative_prompt="blurry" if guided else None,
        lora=tuple((name, 0.8) for name in rng.sample(list(ADAPTER_RANKS), rng.choice([0, 0, 1, 2]))),
    )
    if rng.random() < 1 / 5:
        return cached(request, "cache_dit", residual_diff_threshold=1, max_warmup_steps=1)
    return request


def _check_sensitivity(server: Server, request: Request) -> None:
    """Exit unless another seed changes most of a picture. If it does not, no rounding error would show either."""
    first, second = (server.generate(replace(request, seed=seed)).pictures[0].pixels() for seed in (0, 1))
    if np.mean(first == second) > 1 / 2:
        sys.exit("error: the pictures hardly depend on the seed, so no change would show; use random or real weights")


def _count_changed(server: Server, alone: dict[Request, Pixels], mixes: int, rng: random.Random) -> int:
    """Print the first few pictures that a mix changes, and a summary. Return how many there were."""
    requests, differences, shared = list(alone), [], 0
    for done in range(mixes):
        if done and done % MIXES_A_REPORT == 0:
            print(f"After {done} mixes, {np.count_nonzero(differences)} pictures have changed.", flush=True)
        mix = rng.sample(requests, rng.randint(2, MOST_IN_A_MIX))
        replies, largest_pass = generate_together(server, mix)
        shared += largest_pass > 1
        for request, reply in zip(mix, replies, strict=True):
            differences.append(np.abs(reply.pictures[0].pixels().astype(int) - alone[request]).max())
            if differences[-1] and np.count_nonzero(differences) <= 10:
                print(f"changed by up to {differences[-1]}: {request}")
    if shared == 0:
        sys.exit("error: no mix shared a pass, so nothing was checked")
    changed = int(np.count_nonzero(differences))
    print(f"{shared} of {mixes} mixes shared a pass.")
    print(f"{changed} of their {len(differences)} pictures changed, by up to {max(differences)} of 255.")
    return changed


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mixes", type=int, default=200, help="(default: %(default)s)")
    parser.add_argument("--requests", type=int, default=40, help="that the mixes draw on (default: %(default)s)")
    parser.add_argument("--side", type=int, default=512, help="the longest of any picture (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parse_with_launcher_flags(parser, argv)
    with tempfile.TemporaryDirectory(prefix="omni-invariance-") as folder:
        for name, rank in ADAPTER_RANKS.items():
            recipe = AdapterRecipe(rank=rank, dtype="bf16", seed=rank)
            write_adapter(Path(folder, f"{name}.safetensors"), args.model, recipe)
        room = 2 * MOST_IN_A_MIX * (args.side // 16) ** 2
        flags = ["--lora-dir", folder, "--max-num-batched-tokens", str(max(room, 4096))]
        launcher = Launcher(args.model, args.device, ["--batch-invariant", *args.flags], args.binary, args.timeout)
        rng = random.Random(args.seed)
        requests = [random_request(rng, args.side) for _ in range(args.requests)]
        with launcher.serve(*flags) as server:
            _check_sensitivity(server, requests[0])
            alone = {request: server.generate(request).pictures[0].pixels() for request in requests}
        # A second server has none of the prompts in its cache, so it encodes them in mixes too.
        with launcher.serve(*flags) as server:
            return int(_count_changed(server, alone, args.mixes, rng) > 0)


if __name__ == "__main__":
    sys.exit(main())
