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
from bench.memory import GpuGauge, HostGauge, watch_peak
from tests.reference.client import Client, Reply, Request
from tests.reference.launcher import Launcher


class Runs(NamedTuple):
    """Each run's seconds until its last reply, the mean over all requests, and each stage's median."""

    seconds: list[float]
    mean_latency: float
    stage_seconds: dict[str, float]


@dataclass(frozen=True)
class Timing:
    """One case. `seconds` is the median of `runs`, and each stage's figure the median over their requests."""

    seconds: float
    runs: list[float]
    mean_latency: float  # of all their requests
    warm_up_seconds: float
    stage_seconds: dict[str, float]
    peak_gib: float  # from the launch to the end of this case


@dataclass(frozen=True)
class Measurement:
    """One launch of the server. Its first image is the first case's warm-up."""

    hardware: str
    memory_source: str
    ready_seconds: float
    first_image_seconds: float
    cases: dict[str, Timing]
    flags: str = ""
    novelties: dict[str, list[float]] = field(default_factory=dict)  # the first and second request of a new kind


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
    gauge = GpuGauge() if launcher.device == "cuda" else HostGauge()
    timings = {}
    launched = time.perf_counter()
    with watch_peak(gauge) as peak, launcher.serve() as client:
        ready = time.perf_counter() - launched
        for case in cases:
            [warm_up], *_ = time_runs(client, case, requests, 1)
            seconds, latency, stages = time_runs(client, case, requests, runs)
            timings[str(case)] = Timing(statistics.median(seconds), seconds, latency, warm_up, stages, peak() / 2**30)
        novelties = _time_novelties(client, cases, requests)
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


def time_runs(client: Client, case: Case, requests: Requests, runs: int) -> Runs:
    """Time a case so many times."""
    timed = [time_once(client, [requests.one(case) for _ in range(case.concurrency)]) for _ in range(runs)]
    stages = [reply.stage_seconds for run in timed for _, reply in run]
    return Runs(
        [max(seconds for seconds, _ in run) for run in timed],
        statistics.mean(seconds for run in timed for seconds, _ in run),
        {name: statistics.median(own[name] for own in stages) for name in stages[0]},
    )


def profile(launcher: Launcher, cases: list[Case]) -> dict[str, list[Kernel]]:
    """Time the kernels of one image of each size, slowest first. Profiling costs time, so it has its own launch."""
    requests = Requests()
    kernels = {}
    with tempfile.TemporaryDirectory(prefix="omni-profile-") as folder:
        path = Path(folder, "profile.json")
        with launcher.serve("--profile", str(path)) as client:
            for case in dict.fromkeys(case.shortened() for case in cases):
                client.generate(requests.one(replace(case, steps=2)))  # the first image of a size also makes its plans
                client.generate(requests.one(case))
                rows = [Kernel(**row) for row in json.loads(path.read_text())]
                kernels[str(case)] = sorted(rows, key=lambda kernel: -kernel.seconds)
    return kernels


def _time_novelties(client: Client, cases: list[Case], requests: Requests) -> dict[str, list[float]]:
    """Time the first two requests at a prompt length, and then at a size, that the server has not seen."""
    case, seen = cases[0].shortened(), {case.side for case in cases}
    side = next(side for side in count(max(16, case.side * 3 // 4 // 16 * 16), 16) if side not in seen)
    resized = replace(case, side=side)
    pairs = {
        f"prompt length, {case}": [requests.longer(case), requests.longer(case)],
        f"size, {resized}": [requests.one(resized), requests.one(resized)],
    }
    return {name: [time_once(client, [request])[0][0] for request in pair] for name, pair in pairs.items()}
