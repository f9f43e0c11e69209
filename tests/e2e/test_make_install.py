"""Which torch `make install` asks for, with a stand-in for pip that fails on any other index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PIP = """#!/bin/sh
[ "$1" = config ] && exec echo "$CONFIG"
echo "$@" >> calls
case "$*" in *--index-url*) exit 1 ;; esac
"""
HAS_DRIVER = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()


@pytest.mark.skipif(sys.platform != "linux" or HAS_DRIVER, reason="it needs Linux without NVIDIA's driver")
@pytest.mark.parametrize(
    ("programs", "variables", "index"),
    [
        ([], {}, "https://download.pytorch.org/whl/cpu"),
        (["nvidia-smi"], {}, None),
        ([], {"CONFIG": "global.index-url='https://mirror.example'"}, None),
        (
            [],
            {"CONFIG": "global.index-url='https://mirror.example'", "TORCH_INDEX": "file:///t"},
            "file:///t",
        ),
        ([], {"TORCH_INDEX": ""}, None),
    ],
)
def test_the_cpu_build_is_tried_first_and_the_install_goes_on_without_it(
    pytestconfig, tmp_path, programs, variables, index
):
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(pytestconfig.rootpath / name, tmp_path)
    (folder := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in "pip", *programs:
        (folder / name).write_text(PIP)
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}"} | variables
    subprocess.run(["make", "install"], cwd=tmp_path, env=environment, check=True)
    *first, last = (tmp_path / "calls").read_text().splitlines()
    assert [call.split("--index-url ")[1].split()[0] for call in first] == ([index] if index else [])
    assert last == "install -c constraints.txt -e ."
