"""Start-up, overload, signals and deaths: every request is answered, and no process is left behind."""

import json
import os
import select
import signal
import socket
from contextlib import ExitStack, closing

import pytest

from tests.network import reserved_port
from tests.process import LONG, STEPS_LOGGED, TIMEOUT, draw, eventually, get, is_gone, launch, order, receive
from tests.replies import await_idle, await_metrics, jobs_held
from tests.timing import frozen, still_loading

ENDLESS = {"size": "112x112", "num_inference_steps": 200, "guidance_scale": 4, "n": 10}
"""Far more work than a test waits for."""


@pytest.fixture
def server(turbo_folder):
    with launch(turbo_folder, "--usp", 2, RUST_LOG="info,omni_worker=debug") as process:
        process.await_health()
        yield process


@pytest.fixture
def loading(turbo_folder, tmp_path):
    with still_loading(turbo_folder, tmp_path, "--max-queue", 2) as server_and_release:
        yield server_and_release


def start(server, **fields):
    """Order a picture, and return once the worker has begun it."""
    connection = order(server.port, **fields)
    eventually(lambda: f"size={fields['size']}" in server.stderr)
    return connection


def test_requests_wait_for_the_model_up_to_the_queues_limit(loading):
    server, release = loading
    eventually(lambda: get(server.port, "/health").json()["reason"] == "loading the model")
    assert (get(server.port, "/health").status, get(server.port, "/live").status) == (503, 200)

    connections = {connection.sock: connection for connection in (order(server.port) for _ in range(3))}
    [answered], _, _ = select.select(list(connections), [], [], TIMEOUT)
    refusal = receive(connections.pop(answered))
    assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")

    release()
    assert [receive(connection).status for connection in connections.values()] == [200, 200]


def test_a_worker_that_never_loads_is_given_up(turbo_folder, tmp_path):
    with still_loading(turbo_folder, tmp_path, "--init-timeout", 5) as (server, _):
        assert draw(server.port).status == 503
        assert "--init-timeout" in server.error()
        assert is_gone(server.worker)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_loading_worker_ends_with_the_launcher(loading, how):
    server, _ = loading
    server.popen.send_signal(how)
    eventually(lambda: is_gone(server.worker), seconds=3)


@pytest.mark.parametrize("state", ["idle", "busy", "frozen"])
def test_a_killed_launcher_leaves_no_worker_and_frees_its_port(turbo_folder, state):
    with reserved_port() as port, ExitStack() as stack:
        server = stack.enter_context(launch(turbo_folder, "--usp", 2, "--port", port, **STEPS_LOGGED))
        server.await_health()
        workers = server.workers().values()
        if state == "busy":
            stack.enter_context(closing(start(server, **ENDLESS)))
        if state == "frozen":
            server.worker.suspend()
        server.popen.kill()
        server.popen.wait(TIMEOUT)
        eventually(lambda: all(map(is_gone, workers)), seconds=5)
        with launch(turbo_folder, "--port", port) as successor:
            assert draw(successor.port).status == 200


def test_health_waits_for_every_ranks_warm_up(turbo_folder, tmp_path):
    pipe = tmp_path / "profile.partial"
    os.mkfifo(pipe)  # rank 0 blocks on it at the end of its warm-up
    with launch(turbo_folder, "--usp", 2, "--profile", tmp_path / "profile.json", **STEPS_LOGGED) as server:
        eventually(lambda: server.stderr.count("decoding") == 2)
        assert (get(server.port, "/health").status, get(server.port, "/live").status) == (503, 200)
        pipe.read_bytes()
        server.await_health()


def test_json_logs_follow_a_request_through_every_process(turbo_folder):
    with launch(turbo_folder, "--usp", 2, "--log-format", "json", "--omni", **STEPS_LOGGED) as server:
        request = draw(server.port).headers["x-request-id"]
        server.popen.terminate()
        server.succeeds()
        lines = [json.loads(line) for line in server.stderr.splitlines()]
    ranks = {line.get("span", {}).get("rank") for line in lines if request in json.dumps(line)}
    assert ranks == {None, 0, 1}


def test_all_ranks_leave_a_cancelled_image_at_the_same_step(turbo_folder):
    """https://github.com/vllm-project/vllm-omni/issues/1347."""
    with launch(turbo_folder, "--usp", 2, **STEPS_LOGGED) as server:
        server.await_health()
        with closing(server.begin(size="128x128", num_inference_steps=200, stream=True)) as connection:
            response = connection.getresponse()
            assert any(b'"step":3' in line for line in response)
            response.close()
        await_idle(server.port)
        assert draw(server.port).status == 200
        request = response.headers["x-request-id"]
        first, second = (server.stderr.count(f"rank={rank}}}: stepping request={request}") for rank in (0, 1))
        assert 3 <= first == second < 200


def test_a_client_that_leaves_frees_the_worker(turbo_folder):
    """A pass has room for one job, so the second request must wait."""
    with launch(turbo_folder, "--usp", 2, "--max-num-batched-tokens", 100, **STEPS_LOGGED) as server:
        server.await_health()
        running = start(server, **ENDLESS)
        queued = order(server.port, **ENDLESS | {"size": "144x144"})
        eventually(lambda: jobs_held(server.port) == 2 * ENDLESS["n"])
        queued.close()
        eventually(lambda: jobs_held(server.port) == ENDLESS["n"])
        running.close()
        assert draw(server.port).status == 200
        assert "size=144x144" not in server.stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_signal_lets_requests_finish(server, how):
    workers = server.workers().values()
    with frozen(workers):
        connection = order(server.port, **LONG)
        await_metrics(server.port, num_requests_running=1)
        os.killpg(server.popen.pid, how)  # to the whole group, as a terminal sends it
        eventually(lambda: "signal again" in server.stderr)
    assert receive(connection).status == 200
    server.succeeds()
    assert all(map(is_gone, workers))
    assert server.stdout.splitlines() == [
        f"Listening on http://127.0.0.1:{server.port}",
        f"Listening on grpc://127.0.0.1:{server.grpc_port}",
    ]


def test_connections_that_have_asked_for_nothing_do_not_hold_up_the_exit(server):
    half = b"GET /live HTTP/1.1\r\nHo"
    openings = {server.port: [b"", half, half + b"st: a\r\n\r\n" + half], server.grpc_port: [b"", b"PRI * HT"]}
    with ExitStack() as connections:
        for port, texts in openings.items():
            for text in texts:
                connections.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(text)
        assert draw(server.port).status == 200
        server.popen.terminate()
        server.succeeds()


def test_a_second_signal_abandons_requests(server):
    connection = start(server, **ENDLESS)
    server.popen.terminate()
    eventually(lambda: "signal again" in server.stderr)
    server.popen.terminate()
    assert receive(connection).status == 503
    server.succeeds()


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with launch("/no/such/model", "--port", port) as process:
            assert f"port {port} on 127.0.0.1 is in use" in process.error()


def test_a_workers_own_failure_is_the_one_message(turbo_folder, tmp_path):
    with launch(turbo_folder, "--profile", tmp_path / "missing" / "profile.json") as process:
        assert "cannot write the profile" in process.error()
