"""The Dockerfile, as far as it can be checked without building it."""

import re
import subprocess
import sys
import sysconfig
from importlib.metadata import files, version
from pathlib import Path

from tests.deploy.tools import tool, unavailable
from tests.process import TIMEOUT
from tests.reference.launcher import BINARY, ROOT

DOCKERFILE = ROOT / "deploy" / "Dockerfile"


def test_hadolint_has_no_remark():
    line = [tool("hadolint"), "--failure-threshold=style", DOCKERFILE]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_image_has_the_nccl_that_the_projections_assume():
    [pin] = re.findall(r"nvidia-nccl-cu13==(\S+)", DOCKERFILE.read_text())
    assert tuple(map(int, pin.split("."))) >= (2, 29, 7)


def test_the_libraries_that_are_copied_are_those_that_a_worker_is_given(tmp_path):
    text, wheels = DOCKERFILE.read_text(), Path(sysconfig.get_path("purelib")).resolve()
    if not (wheels / "nvidia").is_dir():
        unavailable("NVIDIA's wheels are not installed; torch brings them on Linux")
    pins = dict(re.findall(r"(nvidia-[\w-]+)==(\S+)", text))
    # The image's cuBLAS and NCCL are newer than torch's. A wheel of the same major version has the same files.
    assert all(pin.split(".")[0] == version(name).split(".")[0] for name, pin in pins.items())
    assert {name for name, pin in pins.items() if pin != version(name)} <= {"nvidia-cublas", "nvidia-nccl-cu13"}
    installed = {Path(file.locate()).resolve() for name in pins for file in files(name)}
    copied = {file for pattern in re.findall(r"/wheels/(nvidia/\S+)", text) for file in wheels.glob(pattern)}

    variables = {"HOME": str(tmp_path), "VIRTUAL_ENV": sys.prefix}
    links = subprocess.check_output([BINARY, "doctor", "--library-path"], env=variables, text=True, timeout=TIMEOUT)
    # The driver comes from the host. NVRTC's wheel also has an alternative build, which Omni never loads.
    given = {link.resolve() for link in Path(links.strip()).iterdir() if not re.search(r"libcuda\.|\.alt\.", link.name)}
    assert given
    assert copied == given <= installed
