"""Installed away from the checkout, the package runs the example through a failure."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support.launching import ROOT, launch

EXAMPLE = ["--nproc_per_node=2", "--local-addr=127.0.0.1", "train.py", "--steps=20", "--device=cpu"]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("safelaunch", "launcher", "handlers"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."],
    ):
        call("git", *command, cwd=copy)
    return copy


@pytest.mark.parametrize(
    ("origin", "kind"), [("wheel", "exception"), pytest.param("git", "kill", marks=pytest.mark.slow)]
)
def test_the_installed_package_runs_the_example(tmp_path, source, origin, kind):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # torch is borrowed from this environment. Its editable copy of safelaunch is not: that needs its own .pth file.
    packages = next(tmp_path.glob("venv/lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    target = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{source.as_uri()}"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *options, target, cwd=tmp_path)
    assert str(packages) in call(python, "-c", "import safelaunch.handlers as h; print(h.__file__)", cwd=tmp_path)

    shutil.copy(ROOT / "examples/train.py", tmp_path)
    for name in ("handlers.py", "launcher.py"):
        (tmp_path / name).write_text("raise SystemExit('the user has a module of this name')")
    faulty = launch(
        tmp_path, *EXAMPLE, f"--fault={kind}:1:12", launcher=str(python.with_name("safelaunch"))
    ).succeeded()
    assert "rank 1 " in faulty.stderr and "resumed at step 11" in faulty.stderr
    assert faulty.stdout == launch(tmp_path, *EXAMPLE).succeeded().stdout


def test_the_example_runs_without_any_launcher(tmp_path):
    assert "done: 3 steps" in call(sys.executable, ROOT / "examples/train.py", "--steps=3", cwd=tmp_path)
    assert not list(tmp_path.iterdir())
