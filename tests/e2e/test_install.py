"""A wheel of this checkout, installed in a new environment elsewhere, serves a model and the page.

That environment borrows the third-party packages of this one, which saves minutes. A test of the wheel's
imports makes up for that, since a borrowed package could hide a dependency that is not declared.
"""

import ast
import re
import subprocess
import sys
import sysconfig
import urllib.request
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tests.support.server
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model

ROOT = Path(__file__).parents[2]
STATIC = ROOT / "router/logitline/web/static"
PACKAGES = ["logitline", "logitline_protocol", "logitline_worker"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def environment(wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", "--no-deps", wheel], check=True)
    # The .pth files of a folder that is added in this way are not read, so an editable install stays unseen.
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def installed_with(distribution, extra=""):
    """The names of all that installing a distribution brings along."""
    found, pending = set(), [(distribution, extra)]
    while pending:
        distribution, extra = pending.pop()
        for needed in map(Requirement, distribution.requires or ()):
            name = canonicalize_name(needed.name)
            if name not in found and (not needed.marker or needed.marker.evaluate({"extra": extra})):
                found.add(name)
                pending += [(each, "") for each in metadata.distributions(name=name)]
    return found


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_wheel_holds_the_three_packages_and_declares_all_that_they_import(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        imported = {
            module for name in names if name.endswith(".py") for module in imports_of(archive.read(name))
        }
    *packages, information = sorted({name.partition("/")[0] for name in names}, key=lambda n: ("." in n, n))
    assert packages == PACKAGES
    distribution = metadata.PathDistribution(zipfile.Path(wheel, f"{information}/"))
    available = installed_with(distribution, "cuda") | installed_with(distribution, "trl")
    providers = metadata.packages_distributions()
    undeclared = {
        module
        for module in imported - {*PACKAGES, *sys.stdlib_module_names}
        if available.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    }
    assert not undeclared


def test_the_installed_wheel_serves_a_model_and_the_page(environment, tmp_path, monkeypatch):
    locate = f"import importlib.util as u; print(*(u.find_spec(p).origin for p in {PACKAGES}), sep='\\n')"
    origins = subprocess.check_output([environment / "bin/python", "-c", locate], text=True).splitlines()
    assert [Path(origin).is_relative_to(environment) for origin in origins] == [True] * 3

    monkeypatch.setattr(tests.support.server, "LOGITLINE", [environment / "bin/logitline"])
    empty_cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with serve({"model": write_tiny_model(tmp_path / "model")}, env=empty_cache) as server:
        (worker,) = server.serving()
        assert psutil.Process(worker["pid"]).cmdline()[0].startswith(str(environment))
        assert {"select", "matmul", "attend"} <= set(re.findall(r"compiling .* once: (\w+)", server.log))

        body = {
            "prompt": [5, 6, 7],
            "max_tokens": 8,
            "logprobs": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        generated = server.call("/v1/completions", body | {"seed": 1})[1]["choices"][0]
        body |= {"prompt": [5, 6, 7, *generated["token_ids"]], "max_tokens": 0, "echo": True}
        scored = server.call("/v1/completions", body)[1]["choices"][0]
        assert len(generated["token_ids"]) == 8
        assert scored["logprobs"]["token_logprobs"][3:] == generated["logprobs"]["token_logprobs"]

        for file in STATIC.rglob("*.*"):
            path = "/" if file.name == "index.html" else f"/static/{file.relative_to(STATIC)}"
            with urllib.request.urlopen(server.url + path) as response:
                assert response.read() == file.read_bytes()
