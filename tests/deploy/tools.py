"""Finding the programs that the tests of `deploy/` run."""

import fcntl
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import pytest

from tests.reference.launcher import ROOT

LIST = Path(__file__).with_name("tools.yml")


def unavailable(why: str) -> NoReturn:
    """Skip the test, or fail it in CI, where everything should be at hand."""
    if os.environ.get("CI"):
        pytest.fail(why, pytrace=False)
    pytest.skip(why)


def tool(name: str) -> str:
    """Return the path of a program in `.tools`, in this Python's environment or on `PATH`."""
    folders = [ROOT / ".tools" / "bin", Path(sys.executable).parent, *os.get_exec_path()]
    with LIST.open() as lock:
        # `.ci/run` holds this while it installs them.
        fcntl.flock(lock, fcntl.LOCK_SH)
        found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found or unavailable(f"{name} is not installed; see {LIST.relative_to(ROOT)} and tests/requirements.txt")
