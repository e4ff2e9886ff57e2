"""Times Omni as a client sees it: from sending a request to holding the bytes of its PNG."""

import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from bench.cases import Case, Requests
from bench.memory import gauge_for, watch_peak
from tests.reference.client import Client, Reply, Request
from tests.reference.launcher import Launcher

DEVICE_STAGES = ("encode", "denoise", "decode")


class Runs(NamedTuple):
    """Each run's seconds until its last reply, the mean latency of all requests, and each stage's median seconds."""

    seconds: list[float]
    mean_latency: float
    stage_seconds: dict[str, float]
    outside_seconds: float  # the median of what requests take beyond their stages on the device


@dataclass(frozen=True)
class Timing:
    """One case's results. `seconds` is the median of `runs`, and `stage_seconds` holds medians over all requests."""

    seconds: float
    runs: list[float]
    mean_latency: float  # over the requests of all runs
    warm_up_seconds: float
    stage_seconds: dict[str, float]
    peak_gib: float  # from the launch to the end of this case


@dataclass(frozen=True)
class Measurement:
    """The results of one launch of the server. `first_image_seconds` ends with the first case's warm-up."""

    hardware: str
    memory_source: str
    ready_seconds: float
    first_image_seconds: float
    cases: dict[str, Timing]
    flags: str = ""
    # Seconds for the first and the second request at a prompt length, and at a size, that the server had not seen.
    novelties: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """One kind of GPU operation, summed over an image."""

    name: str
    calls: int
    seconds: float
    flops: float


def measure(launcher: Launcher, cases: list[Case], runs: int) -> Measurement:
    """Launch a server and time each case `runs` times after a warm-up."""
    requests = Requests()
    gauge = gauge_for(launcher.device)
    timings = {}
    launched = time.perf_counter()
    with watch_peak(gauge) as peak, launcher.serve() as client:
        ready = time.perf_counter() - launched
        for case in cases:
            [warm_up], *_ = time_runs(client, case, requests, 1)
            seconds, latency, stages, _ = time_runs(client, case, requests, runs)
            timings[str(case)] = Timing(statistics.median(seconds), seconds, latency, warm_up, stages, peak() / 2**30)
        novelties = _time_new_shapes(client, cases, requests)
    first_image = ready + next(iter(timings.values())).warm_up_seconds
    return Measurement(gauge.hardware, gauge.source, ready, first_image, timings, " ".join(launcher.flags), novelties)


def time_once(client: Client, batch: list[Request]) -> list[tuple[float, Reply]]:
    """Send requests all at once. Return the seconds until each is answered, with its reply."""
    with ThreadPoolExecutor(len(batch)) as pool:
        start = time.perf_counter()

        def fetch(request: Request) -> tuple[float, Reply]:
            reply = client.fetch(request)
            return time.perf_counter() - start, reply

        return list(pool.map(fetch, batch))


def time_runs(client: Client, case: Case, requests: Requests, runs: int, turns: int = 1) -> Runs:
    """Time a case `runs` times. If the server's work goes round in several `turns`, time each and keep the slowest."""
    # Making up a picture takes long enough for a GPU to cool, so all the requests are made before the first run.
    batches = [[requests.one(case) for _ in range(case.concurrency)] for _ in range(runs * turns)]
    in_order = [time_once(client, batch) for batch in batches]
    by_turn = (in_order[turn::turns] for turn in range(turns))
    timed = max(by_turn, key=lambda own: statistics.median(seconds for run in own for seconds, _ in run))
    stages = [reply.stage_seconds for run in timed for _, reply in run]
    return Runs(
        [max(seconds for seconds, _ in run) for run in timed],
        statistics.mean(seconds for run in timed for seconds, _ in run),
        {name: statistics.median(request[name] for request in stages) for name in stages[0]},
        statistics.median(seconds - _device_seconds(reply) for run in timed for seconds, reply in run),
    )


def _device_seconds(reply: Reply) -> float:
    return sum(reply.stage_seconds[name] for name in DEVICE_STAGES)


def profile(launcher: Launcher, cases: list[Case]) -> dict[str, list[Kernel]]:
    """Time the kernels of one image of each size, slowest first. Profiling is slow, so it uses a new server."""
    requests = Requests()
    kernels = {}
    with tempfile.TemporaryDirectory(prefix="omni-profile-") as folder:
        path = Path(folder, "profile.json")
        with launcher.serve("--profile", str(path)) as client:
            for case in dict.fromkeys(case.shortened() for case in cases):
                client.generate(requests.one(replace(case, steps=2)))  # warms up the kernels for this size
                client.generate(requests.one(case))
                rows = [Kernel(**row) for row in json.loads(path.read_text())]
                kernels[str(case)] = sorted(rows, key=lambda kernel: -kernel.seconds)
    return kernels


def _time_new_shapes(client: Client, cases: list[Case], requests: Requests) -> dict[str, list[float]]:
    """Time the first two requests at a prompt length, and then at a size, that the server has not seen."""
    case, seen = cases[0].shortened(), {case.side for case in cases}
    side = next(side for side in count(max(16, case.side * 3 // 4 // 16 * 16), 16) if side not in seen)
    resized = replace(case, side=side)
    pairs = {
        f"prompt length, {case}": [requests.longer(case), requests.longer(case)],
        f"size, {resized}": [requests.one(resized), requests.one(resized)],
    }
    return {name: [time_once(client, [request])[0][0] for request in pair] for name, pair in pairs.items()}
