"""Installed outside the checkout: a wheel on the oldest dependencies, and a git URL on the newest.

Each environment has its own torch, several GB in uv's cache. UV_TORCH_BACKEND=cpu picks far smaller builds.
"""

import email
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers.paths import ROOT

UV = Path(sys.prefix, "bin", "uv")

pytestmark = pytest.mark.timeout(1800)


def run(*argv, cwd, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "OMNICTL_"))} | variables
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"

    def create(self, python):
        """On that version of Python if this machine has it."""
        find = [UV, "python", "find", "--system", "--no-project", python]
        found = subprocess.run(find, env={**os.environ, "PYENV_VERSION": python}, capture_output=True, text=True)
        run(UV, "venv", "--python", found.stdout.strip() or sys.executable, "venv", cwd=self.folder)

    def install(self, *words):
        run(UV, "pip", "install", "--python", self.bin / "python", *words, cwd=self.folder)

    def check_core(self):
        script = shutil.copy(Path(__file__).with_name("core_works.py"), self.folder)
        versions = json.loads(run(self.bin / "python", script, cwd=self.folder))
        assert "transformers" not in versions
        return versions

    def demo(self, **variables):
        """The demo exits with 1 if anything that it shows is not so."""
        shown = run(self.bin / "omnictl", "demo", cwd=self.folder, **variables)
        print(shown)
        assert shown.count("running engines") >= 2 and shown.count("smuggles fresh weights") == 2
        assert "NOT_FINITE" in shown
        return shown


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--wheel", "--out-dir", folder, ROOT, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def floors(wheel, extra):
    """The lowest version of each package that the wheel claims to work with."""
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/METADATA")]
        needs = map(Requirement, email.message_from_bytes(archive.read(name)).get_all("Requires-Dist"))
    needs = [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {need.name: bound.version for need in needs for bound in need.specifier if bound.operator == ">="}


def pins(versions):
    return [f"{name}=={version}" for name, version in versions.items()]


def test_one_pure_wheel_holds_the_library_and_every_server(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "omnictl", "services", cwd=ROOT)
    assert packed == {name.removeprefix("services/") for name in listed.split() if (ROOT / name).exists()}


def test_the_wheel_works_on_the_oldest_dependencies_and_the_demo_runs_offline(wheel, environment):
    oldest = floors(wheel, extra="")
    assert {"grpcio", "protobuf", "torch"} <= set(oldest)
    environment.create("3.10")
    environment.install(wheel, *pins(oldest))
    versions = environment.check_core()
    assert {name: Version(versions[name]) for name in oldest} == {name: Version(v) for name, v in oldest.items()}

    environment.install(f"{wheel}[transformers]", *pins(floors(wheel, extra="transformers")))
    assert "Offline" in environment.demo(HF_HUB_OFFLINE="1", HF_HOME=str(environment.folder / "empty"))


def test_a_git_url_works_on_the_newest_dependencies_and_the_demo_runs(environment):
    environment.create("3.13")
    environment.install(f"omnictl-rl @ git+{ROOT.as_uri()}")
    print("the newest are", {k: v for k, v in environment.check_core().items() if k in ("grpcio", "protobuf", "torch")})

    environment.install(f"omnictl-rl[transformers] @ git+{ROOT.as_uri()}")
    shown = environment.demo()
    assert "two replicas of HuggingFaceTB/SmolLM2" in shown or os.environ.get("CI") != "true"
