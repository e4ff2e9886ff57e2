"""`omni-launch` as a process, for tests of what `Launcher.serve` hides: start-up, signals, exits and raw HTTP."""

import base64
import http.client
import json
import os
import pty
import re
import select
import subprocess
import tempfile
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tests.reference.client import Picture, Pixels
from tests.reference.launcher import BINARY, LISTENING

TIMEOUT = 60
IMAGES = "/v1/images/generations"
BASE = {"prompt": "a red kettle on a table", "size": "32x32", "seed": 7, "num_inference_steps": 2}
LONG = {"size": "64x64", "num_inference_steps": 60}
"""Long enough to be interrupted."""
STEPS_LOGGED = {"RUST_LOG": "info,omni_worker=trace"}
DEVICE = os.environ.get("OMNI_TEST_DEVICE", "cpu")
"""Where the tests of layouts and recovery run."""
DEVICE_FLAGS = ["--share-gpu"] if DEVICE == "cuda" else []
HTTP_PORT = re.compile(r"Listening on http://127\.0\.0\.1:(\d+)\n")
WORKER_NAME = re.compile(r"omni-rank-(\d+)\.(\d+)")
T = TypeVar("T")


@dataclass(frozen=True)
class Response:
    """An HTTP reply of any status."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> dict[str, Any]:
        """Parse the body."""
        return json.loads(self.body)

    def pixels(self) -> Pixels:
        """Decode the one picture of a successful reply."""
        assert self.status == 200, self.body
        [item] = self.json()["data"]
        return Picture(base64.b64decode(item["b64_json"]), item["seed"], item["prompt_truncated"]).pixels()


def send(
    port: int, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
) -> http.client.HTTPConnection:
    """Send a request, leaving its reply to `receive`. Closing the connection abandons it."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    connection.request(method, path, body, headers or {})
    return connection


def receive(connection: http.client.HTTPConnection) -> Response:
    """Wait for the reply to `send`."""
    with closing(connection):
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())


def get(port: int, path: str) -> Response:
    """Fetch a path."""
    return receive(send(port, "GET", path))


def order(port: int, **fields: object) -> http.client.HTTPConnection:
    """Ask for `BASE` with these fields changed, without waiting."""
    return send(port, "POST", IMAGES, json.dumps(BASE | fields).encode())


def draw(port: int, **fields: object) -> Response:
    """Ask for `BASE` with these fields changed."""
    return receive(order(port, **fields))


def eventually(condition: Callable[[], T], seconds: float = TIMEOUT) -> T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)
    return value


def is_gone(process: psutil.Process) -> bool:
    """Tell whether a process has exited, even if nothing has reaped it."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers_of(launcher: psutil.Process) -> dict[tuple[int, int], psutil.Process]:
    """Return a launcher's workers that have started, by replica and rank."""
    workers = {}
    for child in launcher.children():
        with suppress(psutil.NoSuchProcess):
            if name := WORKER_NAME.match(" ".join(child.cmdline())):
                workers[int(name[1]), int(name[2])] = child
    return workers


@dataclass(frozen=True)
class Process:
    """A running or finished `omni-launch`."""

    popen: subprocess.Popen[bytes]
    logs: Path

    @property
    def stdout(self) -> str:
        """All that it has printed so far."""
        return (self.logs / "stdout").read_text()

    @property
    def stderr(self) -> str:
        """All that it has logged so far."""
        return (self.logs / "stderr").read_text()

    @cached_property
    def port(self) -> int:
        """The port, once it is bound."""
        return int(eventually(lambda: HTTP_PORT.match(self.stdout))[1])

    @cached_property
    def grpc_port(self) -> int:
        """The gRPC port, once it is bound."""
        return int(eventually(lambda: LISTENING.fullmatch(self.stdout))[2])

    @cached_property
    def worker(self) -> psutil.Process:
        """The worker, once it is spawned."""
        return eventually(psutil.Process(self.popen.pid).children)[0]

    def workers(self) -> dict[tuple[int, int], psutil.Process]:
        """Return the workers that have started, by replica and rank."""
        return workers_of(psutil.Process(self.popen.pid))

    def rank(self, rank: int, replica: int = 0) -> psutil.Process:
        """Wait for one worker."""
        return eventually(lambda: self.workers().get((replica, rank)))

    def begin(self, **fields: object) -> http.client.HTTPConnection:
        """Request a picture from an idle server that has `STEPS_LOGGED`, and return once it is being denoised."""
        steps = self.stderr.count("stepping")
        connection = order(self.port, **fields)
        eventually(lambda: self.stderr.count("stepping") > steps)
        return connection

    def await_health(self) -> None:
        """Wait until it serves."""
        eventually(lambda: get(self.port, "/health").status == 200)

    def succeeds(self) -> None:
        """Wait for a clean exit."""
        assert self.popen.wait(TIMEOUT) == 0, self.stderr

    def open_files(self, name: str) -> list[Path]:
        """Return the launcher's descriptors of the files that have `name` in their path."""
        found = []
        for descriptor in Path(f"/proc/{self.popen.pid}/fd").iterdir():
            # A descriptor may be closed while they are listed.
            with suppress(FileNotFoundError):
                if name in str(descriptor.readlink()):
                    found.append(descriptor)
        return found

    def error(self) -> str:
        """Wait for a failure, and return its one message, which must be the last line."""
        assert self.popen.wait(TIMEOUT) == 1, self.stderr
        lines = self.stderr.splitlines()
        assert [line for line in lines if line.startswith("error: ")] == lines[-1:], self.stderr
        return lines[-1]


@contextmanager
def launch(
    *words: object, terminal: int | None = None, descriptors: tuple[int, int] | None = None, **variables: object
) -> Iterator[Process]:
    """Run `omni-launch` on the CPU, and kill it afterwards.

    `terminal` replaces its standard error, and `descriptors` sets its soft and hard limits on open files.
    """
    limited = ["prlimit", "--nofile={}:{}".format(*descriptors)] if descriptors else []
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMNI_", "HF_", "HUGGING"))}
    settings = {"OMNI_DEVICE": "cpu", "OMNI_PORT": 0, "OMNI_GRPC_PORT": 0, "RUST_LOG": "info"} | variables
    with tempfile.TemporaryDirectory(prefix="omni-log-") as folder:
        logs = Path(folder)
        with (logs / "stdout").open("wb") as out, (logs / "stderr").open("wb") as err:
            popen = subprocess.Popen(
                [*limited, BINARY.absolute(), *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=terminal or err,
                env=inherited | {name: str(value) for name, value in settings.items()},
                process_group=0,
            )
        process = Process(popen, logs)
        try:
            yield process
        except Exception as error:
            error.add_note(f"The log of {popen.args}:\n{process.stderr[-4000:]}")
            raise
        finally:
            popen.kill()
            popen.wait(TIMEOUT)
            if worker := vars(process).get("worker"):
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


def screen_of(*words: object, **variables: object) -> str:
    """Run `omni-launch` to a clean exit on a terminal, and return all that it drew there."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    shown = b""
    with launch(*words, terminal=terminal, TERM="xterm", **variables) as process:
        os.close(terminal)
        with suppress(OSError):  # the last writer has gone
            while select.select([screen], [], [], TIMEOUT)[0] and (chunk := os.read(screen, 4096)):
                shown += chunk
        os.close(screen)
        process.succeeds()
    return shown.decode()
