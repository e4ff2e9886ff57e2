"""Under a cap on memory, a rank streams the weights that do not fit and draws the very same pixels.

The CPU backend imitates a GPU's buffer. With OMNI_TEST_DEVICE=cuda the copies are real.
"""

import re

import numpy as np
import psutil
import pytest

from tests.process import DEVICE, DEVICE_FLAGS, draw, eventually, launch
from tests.reference.photos import photo
from tests.replies import error_of, metrics

TOO_SMALL = ("--max-gpu-memory", 0.001)


def start(folder, *flags):
    return launch(folder, *DEVICE_FLAGS, *flags, OMNI_DEVICE=DEVICE)


def least_cap(folder, *flags):
    """Return the flag that the refusal of a far too small cap suggests."""
    with start(folder, *TOO_SMALL, *flags) as process:
        return re.search(r"`(--max-gpu-memory [\d.]+)`", process.error())[1].split()


def host_copy(server):
    """Return the file in which a launch keeps its streamed weights."""
    [file] = server.open_files("omni-weights")
    return file


def test_the_suggested_cap_is_the_least_and_needs_streaming(turbo_folder):
    flag, gib = least_cap(turbo_folder)
    with start(turbo_folder, flag, float(gib) - 0.002) as process:
        assert f"`{flag} {gib}`" in process.error()
    with start(turbo_folder, flag, gib, "--offload", "none") as process:
        assert "`--offload auto`" in process.error()


@pytest.mark.parametrize("layout", ["--usp 2 --vae-patch-parallel-size 1", "-tp 3"])
def test_unequal_ranks_draw_the_size_that_they_reserved(turbo_folder, layout):
    flags = [*layout.split(), "--reserve-size", "288x288"]
    longest = {"prompt": "a kettle " * 200, "max_sequence_length": 1024, "guidance_scale": 2}
    with start(turbo_folder, *flags, *least_cap(turbo_folder, *flags)) as server:
        assert draw(server.port, size="288x288", num_inference_steps=1, **longest).status == 200


def test_a_refusal_suggests_only_flags_that_are_not_given_yet(turbo_folder):
    flags = ["-q", "fp8", "--offload", "none"]
    with start(turbo_folder, *flags, *TOO_SMALL) as process:
        remedies = re.findall(r"`(.+?)`", process.error())
    assert [remedy.split()[0] for remedy in remedies] == ["--max-gpu-memory"]


def test_replicas_share_one_copy_which_outlives_a_rank(turbo_folder):
    cap = least_cap(turbo_folder)
    with start(turbo_folder, *cap) as server:
        expected, one_copy = draw(server.port).pixels(), host_copy(server).stat().st_size
    with start(turbo_folder, *cap, "-dp", 2) as server:
        eventually(lambda: metrics(server.port)["ready_replicas"] == 2)
        killed = list(server.workers().values())
        for worker in killed:
            worker.kill()
        psutil.wait_procs(killed, timeout=5)
        assert np.array_equal(draw(server.port).pixels(), expected)
        assert host_copy(server).stat().st_size == one_copy > 0


def test_a_server_keeps_room_for_its_default_size_if_it_can(turbo_folder):
    large = ["--default-sampling-params", '{"size": "512x512", "num_inference_steps": 1}']
    with start(turbo_folder, *large, *least_cap(turbo_folder, "--reserve-size", "512x512")) as server:
        assert draw(server.port, size="512x512").status == 200
        assert "no room" not in server.stderr
    with start(turbo_folder, *large, *least_cap(turbo_folder)) as server:
        assert [draw(server.port, size=size).status for size in ("32x32", "512x512")] == [200, 400]
        assert "there is no room for the default size, 512x512" in server.stderr


def test_an_image_too_large_for_the_cap_is_refused_with_a_flag_that_makes_room(turbo_folder):
    large = {"size": "512x512", "num_inference_steps": 1}
    cap = least_cap(turbo_folder, "--reserve-size", large["size"])
    with start(turbo_folder, *cap) as server:
        remedy = re.search(r"`(--reserve-size .+?)`", error_of(draw(server.port, **large), 400)["message"])[1]
    with start(turbo_folder, *cap, *remedy.split()) as server:
        assert draw(server.port, **large).status == 200


def test_generate_keeps_room_for_all_its_references(edit_folder, tmp_path):
    (tmp_path / "in.png").write_bytes(photo(64, 64))
    flags = ["generate", "a", "--model", edit_folder, "--steps", 2, "-o", tmp_path / "out.png"]
    flags += ["--image", tmp_path / "in.png"] * 4
    with launch(*flags, *TOO_SMALL) as process:
        cap = re.search(r"`(--max-gpu-memory [\d.]+)`", process.error())[1].split()
    with launch(*flags, *cap) as process:
        process.succeeds()
