"""Time one request on several layouts, against one GPU.

    python -m bench.scaling
    python -m bench.scaling --model qwen-image --timed-steps 3 --link-speeds 300 150 25 10
    python -m bench.scaling --model qwen-image-edit-2511 --timed-steps 3 -- --load-format dummy
    python -m bench.scaling --model /dev/shm/turbo --case 1024:9 "--usp 2" "-tp 2" --case 2048:9 "--usp 4 --ring 2"

A layout is measured if there are enough GPUs, and otherwise projected. A projection runs only rank 0, the busiest
(`--emulate-links`), once for each link speed. Each exchange between ranks holds its CUDA stream and NCCL's
multiprocessors for 15 microseconds plus the time of its bytes, so communication is hidden only where the code really
overlaps it with computation. A projection's picture is mostly blank, and so quick to compress and send: its time
outside the device is taken as no less than one GPU's. Projections are shown beside what `omni-launch plan` predicts.

The GPU's power limit is an average, so the steps of a short request run quicker than those of a long one. To keep that
out of the speed-ups, a layout of N GPUs runs N times `--timed-steps`, and so lasts about as long as one GPU does.
"""

import argparse
import json
import math
import os
import re
import shlex
import subprocess
import sys
import traceback
from dataclasses import asdict, dataclass, replace

import pynvml

from bench.cases import Case, Requests
from bench.memory import GpuGauge, HostGauge
from bench.models import FAILURES, checkpoint, parse_with_model, positive
from bench.omni import DEVICE_STAGES, time_runs
from bench.tables import table
from tests.reference.launcher import Launcher

RUNS = 2
DEGREES = (
    ("--usp", "--ulysses-degree"),
    ("--ring", "--ring-degree"),
    ("-tp", "--tensor-parallel-size"),
    ("--cfg-parallel-size",),
)
ONE_GPU = ""
LINK_SPEEDS = [300, 150, 25, 10]
"""In GB/s: NVLink at best and for one pair, and PCIe 4 with peer access and without."""
PLAN_ROW = re.compile(r"^.+?  +[\d.]+ +([\d.]+) +\d+(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Row:
    """One case on one layout. `denoise` is for all the case's steps, of which `timed_steps` really ran."""

    case: str
    layout: str
    gpus: int
    link_speed: float | None  # in GB/s, if the time is projected
    timed_steps: int
    encode: float
    denoise: float
    decode: float
    outside: float  # seconds outside the device: HTTP, the queue and PNG encoding
    planned: float | None = None  # the speed-up that `plan` predicts for a projection

    def seconds(self, alone: "Row") -> float:
        """Return the whole request's time, given the same case's row for one GPU."""
        outside = max(self.outside, alone.outside) if self.link_speed else self.outside
        return self.encode + self.denoise + self.decode + outside

    def basis(self) -> str:
        """Say whether the time was measured or projected, and whether it was scaled up from fewer steps."""
        scaled = "" if self.timed_steps == Case.parse(self.case).steps else f", scaled from {self.timed_steps} steps"
        return (f"projected at {self.link_speed:g} GB/s" if self.link_speed else "measured") + scaled


def _degrees(layout: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"the layout `{layout}`", add_help=False, allow_abbrev=False)
    for names in DEGREES:
        parser.add_argument(*names, type=positive, default=1)
    return parser.parse_known_args(shlex.split(layout.replace("_", "-")))[0]


def ranks(layout: str) -> int:
    """Return the number of ranks that work on one picture in a layout."""
    return math.prod(vars(_degrees(layout)).values())


def scaling_table(rows: list[Row]) -> str:
    """Show each layout's time, and how many times quicker than one GPU it is."""
    alone = {row.case: row for row in rows if row.layout == ONE_GPU}
    lines = [["case", "layout", "GPUs", "seconds", "speed-up", "encode", "denoise", "decode", "basis"]]
    for case, one in alone.items():
        for row in (row for row in rows if row.case == case):
            stages = (f"{seconds:.3f}" for seconds in (row.encode, row.denoise, row.decode))
            figures = (f"{row.seconds(one):.3f}", f"{one.seconds(one) / row.seconds(one):.2f}x", *stages)
            lines.append([case, row.layout or "one GPU", str(row.gpus), *figures, row.basis()])
    return table(lines)


def link_table(rows: list[Row]) -> str:
    """Show each projected layout's speed-up at each link speed, with `plan`'s and how far that is off."""
    alone = {row.case: row for row in rows if row.layout == ONE_GPU}
    speeds = list(dict.fromkeys(row.link_speed for row in rows if row.link_speed))
    cells: dict[tuple[str, str, str], dict[float, str]] = {}
    for case, one in alone.items():
        for row in rows:
            if row.case == case and row.link_speed and row.planned:
                speed_up = one.seconds(one) / row.seconds(one)
                cell = f"{speed_up:.2f}x (plan {row.planned:.2f}x, {row.planned / speed_up - 1:+.0%})"
                cells.setdefault((case, row.layout, str(row.gpus)), {})[row.link_speed] = cell
    lines = [[*key, *(by_speed.get(speed, "") for speed in speeds)] for key, by_speed in cells.items()]
    return table([["case", "layout", "GPUs", *(f"{speed:g} GB/s" for speed in speeds)], *lines])


def planned_speed_up(launcher: Launcher, case: Case, layout: str, link_speed: float) -> float:
    """Return how many times quicker than one GPU `plan` predicts a layout to be, with all the weights resident."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-q", "--quantization", default="none")
    quantization = parser.parse_known_args(launcher.flags)[0].quantization
    command = [str(launcher.binary.absolute()), "plan", str(launcher.model), "--size", f"{case.side}x{case.side}"]
    command += ["-q", quantization, "--gpu-memory", "1000", "--link-speed", str(link_speed)]

    def seconds(*flags: str) -> float:
        plan = subprocess.check_output([*command, *flags], text=True, timeout=launcher.timeout)
        return next(float(figure) for figure, notes in PLAN_ROW.findall(plan) if notes.endswith("<- yours"))

    return seconds("-dp", "1") / seconds(*shlex.split(layout))


def _visible_gpus() -> int:
    pynvml.nvmlInit()
    present, chosen = int(pynvml.nvmlDeviceGetCount()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if chosen is None else min(present, len(chosen.split(",")))


def _link_speeds(layout: str, args: argparse.Namespace) -> list[float | None]:
    """Return the speeds to project a layout at, or only None if it is to be measured."""
    gpus = ranks(layout)
    projected = args.device == "cuda" and gpus > 1 and (args.project or gpus > _visible_gpus())
    return [*map(float, args.link_speeds)] if projected else [None]


def _time_layout(
    launcher: Launcher, layout: str, link_speed: float | None, cases: list[Case], args: argparse.Namespace
) -> list[Row]:
    gpus, requests, rows = ranks(layout), Requests(), []
    emulation = [f"--emulate-links={link_speed}"] if link_speed else []
    # CFG's halves take turns with the prompt, which is more work than the negative one. A projection must have it.
    turns = _degrees(layout).cfg_parallel_size if link_speed else 1
    with launcher.serve(*shlex.split(layout), *emulation) as client:
        for case in cases:
            timed = replace(case, steps=min(case.steps, gpus * (args.timed_steps or case.steps)))
            # A time that is scaled up must not include the schedule's modulation, so the warm-up has the same schedule.
            for _ in range(turns):
                client.generate(requests.one(timed if timed != case else replace(case, steps=min(case.steps, 3))))
            _, _, stages, outside = time_runs(client, timed, requests, args.runs or RUNS, turns)
            encode, denoise, decode = (stages[name] for name in DEVICE_STAGES)
            denoise *= case.steps / timed.steps
            planned = planned_speed_up(launcher, case, layout, link_speed) if link_speed else None
            row = Row(str(case), layout, gpus, link_speed, timed.steps, encode, denoise, decode, outside, planned)
            rows.append(row)
    return rows


def _time_layouts(
    launcher: Launcher, layouts: dict[Case, list[str]], args: argparse.Namespace, rows: list[Row]
) -> bool:
    """Launch each layout once a link speed, for all its cases, and tell whether all worked. A failure is skipped."""
    distinct, worked = dict.fromkeys([ONE_GPU, *(layout for wanted in layouts.values() for layout in wanted)]), True
    for layout, link_speed in [(each, speed) for each in distinct for speed in _link_speeds(each, args)]:
        cases = [case for case, wanted in layouts.items() if layout in (ONE_GPU, *wanted)]
        try:
            new = _time_layout(launcher, layout, link_speed, cases, args)
        except FAILURES as error:
            if layout == ONE_GPU:
                raise
            print(f"{layout} failed:", *traceback.format_exception_only(error), file=sys.stderr)
            worked = False
            continue
        rows += new
        # Rows are printed at once, in case the run is cut short.
        for row in new:
            print(json.dumps(asdict(row)), file=sys.stderr, flush=True)
    return worked


def _parse() -> tuple[argparse.Namespace, dict[Case, list[str]]]:
    parser = argparse.ArgumentParser(
        "python -m bench.scaling", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--case", nargs="+", action="append", metavar=("SIDE:STEPS", "LAYOUT"), help="default: as in bench/models.py"
    )
    parser.add_argument("--timed-steps", type=positive, help="run this many steps for each GPU, and scale their time")
    parser.add_argument("--project", action="store_true", help="project even if there are enough GPUs to measure")
    parser.add_argument(
        "--link-speeds", nargs="+", type=positive, default=LINK_SPEEDS, metavar="GB/S", help="default: %(default)s"
    )
    args, model = parse_with_model(parser)
    if args.project and args.device == "cpu":
        parser.error("--project needs --device cuda")
    layouts: dict[Case, list[str]] = {}
    for text, *wanted in args.case or []:
        try:
            case = Case.parse(text)
        except ValueError:
            case = None
        if case is None or case.concurrency > 1:
            parser.error(f"--case starts with SIDE:STEPS, not `{text}`")
        if idle := [layout for layout in wanted if ranks(layout) == 1]:
            parser.error(f'`{idle[0]}` has one rank: give each layout as one argument, such as "--usp 2"')
        layouts.setdefault(case, []).extend(wanted)
    return args, layouts or model.layouts


def main() -> int:
    """Run the command line and return its exit status."""
    args, layouts = _parse()
    hardware = (GpuGauge() if args.device == "cuda" else HostGauge()).hardware
    rows: list[Row] = []
    try:
        with checkpoint(args.model, args.flags) as model:
            launcher = Launcher(model, args.device, args.flags, args.binary, args.timeout)
            worked = _time_layouts(launcher, layouts, args, rows)
    except FAILURES as error:
        raise SystemExit("".join(traceback.format_exception_only(error))) from error
    print(f"Scaling on {hardware}. A projection assumes its link speed and 15 microseconds an exchange.\n")
    print(scaling_table(rows))
    if any(row.link_speed for row in rows):
        print(f"\nProjected speed-ups, by link speed:\n\n{link_table(rows)}")
    if args.json:
        args.json.write_text(json.dumps({"hardware": hardware, "rows": [asdict(row) for row in rows]}, indent=2) + "\n")
    return 0 if worked else 1


if __name__ == "__main__":
    sys.exit(main())
