"""A rank on the orchestrator's host returns a picture through shared memory if it can, and otherwise in a message."""

import numpy as np
import psutil

from tests.process import draw, eventually, launch


def test_each_picture_in_turn_goes_through_the_mailbox(turbo_folder):
    with launch(turbo_folder) as server:
        for seed in (1, 2):
            pixels = draw(server.port, seed=seed).pixels().astype(np.uint8).tobytes()
            [mailbox] = server.open_files("omni-mailbox")
            assert mailbox.read_bytes().startswith(pixels)


def test_a_limit_on_file_sizes_costs_only_the_mailbox(turbo_folder):
    with launch(turbo_folder) as server:
        expected = draw(server.port, seed=1).pixels()
        psutil.Process(server.popen.pid).rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        server.rank(0).kill()
        assert np.array_equal(draw(server.port, seed=1).pixels(), expected)
        eventually(lambda: not server.open_files("omni-mailbox"))
