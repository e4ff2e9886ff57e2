"""Models named by a Hugging Face id, from a stand-in for the hub on this host."""

import hashlib
import json
import re
import socket
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.process import draw, get, launch, order, receive, screen_of

REPOSITORY = "owner/tiny"
WEIGHTS = "vae/diffusion_pytorch_model.safetensors"
UNUSED = ["assets/banner.txt", "single-file.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"]


class Hub(ThreadingHTTPServer):
    """Serves one repository. Like the real hub, it redirects weights to another host, and configs within itself."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.files |= dict.fromkeys(UNUSED, b"unused")
        self.commit = "a" * 40
        self.token = None
        self.down = False
        self.answering = threading.Event()
        self.answering.set()
        self.honours_ranges = True
        self.weights_allowance = []
        """How many bytes each of the next transfers of `WEIGHTS` gets before it is cut."""
        self.requests = 0
        self.sent = Counter()
        self.storage_saw_token = False


class Handler(BaseHTTPRequestHandler):
    """Answers one request as its `Hub` is set up to."""

    def handle(self):
        """Bear a client that has given up waiting."""
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        """Route the request."""
        hub = self.server
        hub.requests += 1
        hub.answering.wait(60)
        authorization = self.headers["Authorization"]
        if hub.down:
            self._reply(503)
        elif stored := re.fullmatch("/storage/(.+)", self.path):
            hub.storage_saw_token |= authorization is not None
            self._send_file(stored[1])
        elif hub.token and authorization != f"Bearer {hub.token}":
            self._reply(401)
        elif re.fullmatch(f"/api/models/{REPOSITORY}/revision/(main|refs%2Fpr%2F1|{hub.commit})", self.path):
            listing = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self._reply(200, json.dumps(listing).encode())
        elif resolved := re.fullmatch(f"/{REPOSITORY}/resolve/{hub.commit}/(.+)", self.path):
            self._redirect(resolved[1])
        elif cached := re.fullmatch("/api/resolve-cache/(.+)", self.path):
            self._send_file(cached[1])
        else:
            self._reply(404)

    def do_HEAD(self):
        """Answer as for GET, without the body."""
        self.do_GET()

    def _redirect(self, name):
        contents = self.server.files[name]
        if name.endswith(".safetensors"):
            location = f"http://localhost:{self.server.server_port}/storage/{name}"
            self._reply(302, location=location, x_linked_etag=etag(contents), x_linked_size=len(contents))
        else:
            self._reply(307, location=f"/api/resolve-cache/{name}")

    def _send_file(self, name):
        hub, contents = self.server, self.server.files[name]
        ranged = hub.honours_ranges and re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        body = contents[int(ranged[1]) :] if ranged else contents
        allowed = hub.weights_allowance.pop(0) if name == WEIGHTS and hub.weights_allowance else None
        if self.command == "GET":
            hub.sent[name] += len(body[:allowed])
        self._reply(206 if ranged else 200, body, allowed, etag=etag(contents))

    def _reply(self, status, body=b"", allowed=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body), "connection": "close"}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:allowed])

    def log_message(self, *_):
        """Keep the tests' output quiet."""


def etag(contents):
    return f'"{hashlib.sha256(contents).hexdigest()}"'


@pytest.fixture
def hub(turbo_folder):
    with Hub(turbo_folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def mirror(hub, tmp_path):
    """The variables that lead to `hub`, with an empty cache."""
    return {
        "HF_HOME": tmp_path,
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}/",
        "NO_PROXY": "127.0.0.1,localhost",
    }


@pytest.fixture
def serve(mirror):
    def start(*flags, model=REPOSITORY, **variables):
        return launch(model, *flags, **mirror, **variables)

    return start


def picture(launched):
    with launched as server:
        response = draw(server.port, response_format="file")
        assert response.status == 200, server.stderr
        return response.body


def error(launched):
    with launched as server:
        return server.error()


def test_a_download_is_the_model_and_python_finds_it(hub, serve, turbo_folder, tmp_path):
    assert picture(serve()) == picture(launch(turbo_folder))
    assert hub.sent.keys() == hub.files.keys() - set(UNUSED)
    snapshot = snapshot_download(REPOSITORY, cache_dir=tmp_path / "hub", local_files_only=True)
    assert (tmp_path / snapshot / WEIGHTS).read_bytes() == hub.files[WEIGHTS]


def test_the_server_is_live_during_a_download_and_requests_wait(hub, serve):
    hub.answering.clear()
    with serve() as server:
        waiting = order(server.port)
        assert get(server.port, "/live").status == 200
        assert get(server.port, "/health").json()["reason"] == "fetching the model"
        hub.answering.set()
        assert receive(waiting).status == 200


def test_a_new_commit_downloads_only_what_changed(hub, serve):
    picture(serve())
    hub.sent.clear()
    hub.commit = "b" * 40
    hub.files["vae/config.json"] += b"\n"
    picture(serve())
    assert hub.sent.keys() == {"vae/config.json"}


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cut_transfer_is_resumed(hub, serve, turbo_folder, honours_ranges):
    hub.weights_allowance, hub.honours_ranges = [1000, 2000], honours_ranges
    assert picture(serve()) == picture(launch(turbo_folder))
    assert hub.sent[WEIGHTS] == len(hub.files[WEIGHTS]) + (0 if honours_ranges else 3000)


def test_the_next_launch_resumes_what_one_gave_up(hub, serve):
    hub.weights_allowance = [1000, 0, 0, 0]
    assert WEIGHTS in error(serve())
    picture(serve())
    assert hub.sent[WEIGHTS] == len(hub.files[WEIGHTS])


def test_the_token_goes_to_the_hub_only(hub, serve):
    hub.token = "secret"
    assert "set HF_TOKEN" in error(serve())
    picture(serve(HF_TOKEN="secret"))
    assert not hub.storage_saw_token


def test_offline_uses_the_cache_and_never_the_hub(hub, serve):
    assert "unset HF_HUB_OFFLINE" in error(serve(HF_HUB_OFFLINE=1))
    assert hub.requests == 0
    online = picture(serve("--revision", "refs/pr/1"))
    requests = hub.requests
    for revision in ("refs/pr/1", hub.commit):
        assert picture(serve("--revision", revision, HF_HUB_OFFLINE=1)) == online
    assert hub.requests == requests


def test_the_cache_stands_in_for_a_hub_that_is_down_or_silent(hub, serve):
    hub.down = True
    assert "HF_ENDPOINT" in error(serve())
    hub.down = False
    online = picture(serve())
    hub.down = True
    assert picture(serve()) == online
    hub.answering.clear()
    assert picture(serve(HF_HUB_ETAG_TIMEOUT=1)) == online


def test_an_unknown_repository_or_revision_is_named(serve):
    assert "`owner/other` is not a folder, and the hub answered 404" in error(serve(model="owner/other"))
    assert "404 for revision v9" in error(serve("--revision", "v9"))


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, serve):
    hub.files["model_index.json"] = hub.files["model_index.json"].replace(b"ZImagePipeline", b"FluxPipeline")
    assert "FluxPipeline" in error(serve())
    assert hub.sent.keys() == {"model_index.json"}


def weights_sent(hub):
    return [name for name in hub.sent if name.endswith(".safetensors")]


def test_an_impossible_layout_is_refused_before_the_weights_are_fetched(hub, serve):
    assert "-tp 5" in error(serve("-tp", 10))
    assert weights_sent(hub) == []


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="the system may have CUDA's libraries")
def test_a_missing_library_is_named_before_the_hub_is_asked(hub, serve, tmp_path):
    nowhere = dict.fromkeys(["PATH", "HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH"], tmp_path)
    assert "cuDNN (libcudnn.so.9) was not found: run `pip install" in error(serve("--device", "cuda", **nowhere))
    assert hub.requests == 0


def test_a_missing_gpu_or_a_taken_master_port_is_named_before_the_hub_is_asked(hub, serve):
    assert "--device cpu" in error(serve("--device", "cuda", CUDA_VISIBLE_DEVICES=""))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--nnodes", 2, "--usp", 2, "--cluster-token", "ours", "--master-port", taken.getsockname()[1]]
        assert "--master-port" in error(serve(*flags))
    assert hub.requests == 0


def test_a_plan_and_dummy_weights_fetch_only_the_configs(hub, serve, mirror):
    with launch("plan", REPOSITORY, "--num-gpus", 2, CUDA_VISIBLE_DEVICES="", **mirror) as plan:
        plan.succeeds()
    dummy = picture(serve("--load-format", "dummy"))
    assert weights_sent(hub) == []
    assert "unset HF_HUB_OFFLINE" in error(serve(HF_HUB_OFFLINE=1))
    assert picture(serve()) != dummy


def test_a_download_has_a_progress_bar(mirror, tmp_path):
    flags = ["--model", REPOSITORY, "--size", "16x16", "-o", tmp_path / "a.png"]
    assert re.search(r"Downloading .*B/\d+\.\d+ MiB", screen_of("generate", "a kettle", *flags, **mirror))
