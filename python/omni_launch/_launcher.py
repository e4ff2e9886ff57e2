"""The `omni-launch serve` process behind an `Omni`: its flags, its log and its end."""

import json
import logging
import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from omni_launch._results import OmniError

LOGGER = logging.getLogger("omni_launch")
LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO}
LISTENING = re.compile(r"Listening on (\w+)://(\S+)\n")
STOP_SECONDS = 10


class Launcher:
    """A server on free loopback ports, with a key that keeps the host's other users out.

    Attributes:
        key: What a call must send as its bearer token.
        ended: Done once a process that was started has ended.
    """

    def __init__(self, flags: Mapping[str, object], *, is_shown: bool) -> None:
        """If it `is_shown`, its progress and its ordinary log lines go to standard error until `hide`."""
        given = {name: _text(name, value) for name, value in flags.items() if value is not None}
        if given.get("node_rank", "0") != "0":
            raise OmniError("only node 0 takes requests; start the other nodes with `omni-launch serve`")
        keys = given.pop("api_key", None) or secrets.token_urlsafe()
        self.key = keys.split(",")[0].strip()
        self._is_shown, self._showing = is_shown, threading.Lock()
        self._error: str | None = None
        self._bar: tqdm[NoReturn] | None = None

        fixed = {"log_format": "json", "parent_pid": os.getpid()}
        settings = {"host": "127.0.0.1", "port": 0, "grpc_port": 0} | given | fixed
        variables = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        variables |= {"OMNI_API_KEY": keys, "RUST_LOG": f"{os.environ.get('RUST_LOG') or 'info'},progress=trace"}
        self._line = [str(_executable()), "serve", *(f"--{name}={value}" for name, value in settings.items())]
        self._variables = variables
        self._process: Future[subprocess.Popen[str]] = Future()
        self.ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="omni-launch", daemon=True)

    def start(self) -> str:
        """Start the server, and return gRPC's `HOST:PORT` once it is bound."""
        self._thread.start()
        output = self._process.result().stdout
        assert output
        with output as lines:
            http, grpc = (LISTENING.fullmatch(lines.readline()) for _ in range(2))
        if not (http and grpc):
            raise OmniError(self.cause_of_exit(STOP_SECONDS) or "omni-launch did not print its ports")
        if http[1] != "http":
            raise OmniError("`Omni` reaches its own server without TLS; remove `ssl_keyfile` and `ssl_certfile`")
        return grpc[2]

    def hide(self) -> None:
        """Stop showing its progress and its ordinary log lines."""
        with self._showing:
            self._is_shown = False
            self._close_bar()

    def cause_of_exit(self, seconds: float) -> str | None:
        """Wait this long for the process to end, and return why it did, or `None` if it still runs."""
        try:
            status = self._process.result().wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self._thread.join(STOP_SECONDS)
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return self._error or f"omni-launch {ending}"

    def stop(self) -> None:
        """Return once the launcher has gone, however far `start` came. Its workers do not outlive it."""
        if self._process.cancel() or self._process.exception():
            return
        process = self._process.result()
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
        finally:
            process.kill()
            process.wait()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        """Spawn the process and relay its log. On the caller's thread, Ctrl-C could lose a process just spawned."""
        if not self._process.set_running_or_notify_cancel():
            return
        try:
            # In a session of its own it misses Ctrl-C and a notebook's interrupt, which should stop only a `generate`.
            process = subprocess.Popen(
                self._line,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._variables,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._process.set_exception(OmniError(f"cannot start omni-launch: {error}"))
            return
        self._process.set_result(process)
        assert process.stderr
        with process.stderr as lines:
            for line in lines:
                # If this thread ended, as it would on a closed standard error, the server's log would be lost.
                with self._showing, suppress(OSError, ValueError):
                    self._relay(_parse(line.rstrip()))
        self.hide()
        self.ended.set_result(None)

    def _relay(self, entry: dict[str, str]) -> None:
        if "stage" in entry and "done" in entry and "total" in entry:
            self._advance(entry["stage"], int(entry["done"]), int(entry["total"]))
            return
        level, message = LEVELS.get(entry.pop("level", ""), logging.DEBUG), entry.pop("message", "")
        details = [f"{name}={value}" for name, value in entry.items() if name not in ("timestamp", "span")]
        if level == logging.ERROR:
            self._error = message
        LOGGER.log(level, " ".join([message, *details]))
        if level == logging.INFO and self._is_shown and not LOGGER.isEnabledFor(level):
            tqdm.write(message, file=sys.stderr)

    def _advance(self, stage: str, done: int, total: int) -> None:
        if not self._is_shown or (self._bar is None and done == total):
            return
        if self._bar is None:
            self._bar = tqdm(desc=stage, total=total, unit="B", unit_scale=True, leave=False)
        self._bar.desc, self._bar.total = stage, total
        self._bar.update(done - self._bar.n)
        if done == total:
            self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _parse(line: str) -> dict[str, str]:
    """Read a line of the log. Only a mistake in the flags, a panic or a library's own output is not JSON."""
    with suppress(ValueError):
        if isinstance(entry := json.loads(line), dict):
            return {name: str(value) for name, value in entry.items()}
    return {"level": "ERROR" if line.startswith("error: ") else "WARN", "message": line.removeprefix("error: ")}


def _text(name: str, value: object) -> str:
    """Write a value as its flag takes it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping) and name in ("lora_modules", "lora_paths"):
        return ",".join(f"{adapter}={path}" for adapter, path in value.items())
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _executable() -> Path:
    """Return the binary that `OMNI_LAUNCH` names, or else the wheel's. Its environment need not be active."""
    if named := os.environ.get("OMNI_LAUNCH"):
        return Path(named)
    installed = (file for wheel in metadata.distributions(name="omni-launch") for file in wheel.files or [])
    for path in (Path(str(file.locate())) for file in installed if file.name == "omni-launch"):
        if path.is_file():
            return path.resolve()
    raise OmniError("the binary omni-launch is not installed; install the wheel, or set OMNI_LAUNCH to its path")
