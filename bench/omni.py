"""Times Omni as a client sees it: from sending a request to holding the bytes of its PNG."""

import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.cases import Case, Requests
from bench.memory import GpuGauge, HostGauge, watch_peak
from tests.reference.client import Client, Reply
from tests.reference.launcher import Launcher


@dataclass(frozen=True)
class Timing:
    """One case. `seconds` is the median of `runs`, and each stage's figure the median over their requests."""

    seconds: float
    runs: list[float]
    warm_up_seconds: float
    stage_seconds: dict[str, float]
    peak_gib: float  # from the launch to the end of this case


@dataclass(frozen=True)
class Measurement:
    """One launch of the server. Its first image has the first case's size and steps."""

    hardware: str
    memory_source: str
    ready_seconds: float
    first_image_seconds: float
    cases: dict[str, Timing]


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
        client.generate(requests.one(cases[0]))
        first_image = time.perf_counter() - launched
        for case in cases:
            warm_up, *timed = (_time_once(client, case, requests) for _ in range(1 + runs))
            seconds = [elapsed for elapsed, _ in timed]
            stages = _median_stages([reply for _, replies in timed for reply in replies])
            timings[str(case)] = Timing(statistics.median(seconds), seconds, warm_up[0], stages, peak() / 2**30)
    return Measurement(gauge.hardware, gauge.source, ready, first_image, timings)


def profile(launcher: Launcher, cases: list[Case]) -> dict[str, list[Kernel]]:
    """Time the kernels of one image of each size, slowest first. Profiling costs time, so it has its own launch."""
    requests = Requests()
    kernels = {}
    with tempfile.TemporaryDirectory(prefix="omni-profile-") as folder:
        path = Path(folder, "profile.json")
        with launcher.serve("--profile", str(path)) as client:
            for case in dict.fromkeys(Case(case.side, case.steps) for case in cases):
                client.generate(requests.one(case))  # the first image of a size also makes its plans
                client.generate(requests.one(case))
                rows = [Kernel(**row) for row in json.loads(path.read_text())]
                kernels[str(case)] = sorted(rows, key=lambda kernel: -kernel.seconds)
    return kernels


def _time_once(client: Client, case: Case, requests: Requests) -> tuple[float, list[Reply]]:
    batch = [requests.one(case) for _ in range(case.concurrency)]
    with ThreadPoolExecutor(case.concurrency) as pool:
        start = time.perf_counter()
        replies = list(pool.map(client.generate, batch))
        return time.perf_counter() - start, replies


def _median_stages(replies: list[Reply]) -> dict[str, float]:
    stages = replies[0].stage_seconds
    return {stage: statistics.median(reply.stage_seconds[stage] for reply in replies) for stage in stages}
