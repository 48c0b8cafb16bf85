"""Installs this checkout into a temporary folder, with no pip and no network, and finds out what the machine has."""

import compileall
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROBE_SECONDS = 180
_PROBE = """
import importlib.metadata, importlib.util, json, safelaunch, torch, torch.distributed
found = [name for name in ("torch", "lightning", "transformers", "xxhash", "numpy") if importlib.util.find_spec(name)]
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
versions = {name: importlib.metadata.version(name) for name in found}
if gpus and torch.distributed.is_nccl_available():
    versions.update(CUDA=torch.version.cuda, NCCL=".".join(map(str, torch.cuda.nccl.version())))
print(json.dumps({"gpus": gpus, "versions": versions, "package": safelaunch.__file__}))
"""
_WITHOUT_XXHASH = """xxhash is not installed. On a machine with a network, run

    python3 -m pip download --no-deps --python-version {python} --platform {platform} -d wheels xxhash

Bring that folder, and add `--wheels wheels`. Nothing is installed for good."""


class UnfitError(Exception):
    """Why no check can run here."""


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...]  # empty under --cpu
    versions: dict[str, str]
    command: Path  # `safelaunch`
    environment: dict[str, str]


def install(site):
    """What pip would make of pyproject.toml: the packages under their names, and the entry points."""
    project = (ROOT / "pyproject.toml").read_text()
    for package, folder in re.findall(r'"([\w.]+)" = "(\w+)"', re.search(r"(?m)^package-dir = .*", project)[0]):
        shutil.copytree(ROOT / folder, site.joinpath(*package.split(".")), ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(site, quiet=2, workers=0)
    groups = re.findall(r'(?m)^\[project\.entry-points\."(.+)"\]\n((?:.+\n)+)', project)
    (metadata := site / "safelaunch-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: safelaunch\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("".join(f"[{name}]\n{body}" for name, body in groups).replace('"', ""))
    module, function = re.search(r'(?m)^\[project\.scripts\]\nsafelaunch = "(.+):(.+)"', project).groups()
    (command := site.parent / "bin/safelaunch").parent.mkdir()
    command.write_text(f"from {module} import {function}\n\n{function}()\n")
    return command


def unpack(wheels, site):
    if not (files := sorted(wheels.glob("*.whl"))):
        raise UnfitError(f"--wheels: there is no .whl file in {wheels}")
    for file in files:
        try:
            with zipfile.ZipFile(file) as wheel:
                wheel.extractall(site)
        except zipfile.BadZipFile:
            raise UnfitError(f"--wheels: {file} is not a wheel") from None


def environment_for(scratch, torch_spec):
    """Every cache is in `scratch`, and every connection on loopback."""
    dropped = ("PET_", "SAFELAUNCH_", "SLURM_", "TORCH_NCCL_")  # the checks are of the defaults
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    path = [scratch / "site", ROOT / "benchmarks", *filter(None, [kept.get("PYTHONPATH")])]
    caches = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "HF_HOME", "XDG_CACHE_HOME")
    if not os.path.exists(torch_spec.cached or ""):  # or each start would compile torch, which flatters a warm one
        kept.pop("PYTHONDONTWRITEBYTECODE", None)
        caches += ("PYTHONPYCACHEPREFIX",)
    for name in caches:
        (scratch / name.lower()).mkdir()
    return {
        "NCCL_DEBUG": "WARN",
        **kept,
        **{name: str(scratch / name.lower()) for name in caches},
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # Runs are compared bit for bit, so neither cuBLAS nor the compiler may choose its kernels by chance.
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TORCHINDUCTOR_DETERMINISTIC": "1",
    }


def prepare(scratch, cpu, wheels=None):
    """Raises UnfitError."""
    if (torch_spec := importlib.util.find_spec("torch")) is None:
        raise UnfitError(f"{sys.executable} has no torch. Run this with the Python that you train with")
    command = install(site := scratch / "site")
    if wheels is not None:
        unpack(wheels, site)
    environment = environment_for(scratch, torch_spec) | ({"CUDA_VISIBLE_DEVICES": ""} if cpu else {})
    line = [sys.executable, "-c", _PROBE]
    try:
        probe = subprocess.run(
            line, cwd=scratch, env=environment, capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UnfitError(f"importing torch and asking it for the GPUs took over {PROBE_SECONDS} s") from None
    if probe.returncode:
        raise UnfitError(f"torch cannot be imported, or cannot ask for the GPUs:\n{probe.stderr}")
    found = json.loads(probe.stdout.splitlines()[-1])
    versions = {"Python": platform.python_version(), **found["versions"]}
    problems = []
    if not Path(found["package"]).is_relative_to(site):
        problems.append(f"the safelaunch at {found['package']} comes before this checkout's")
    if not cpu and not found["gpus"]:
        problems.append(f"torch {versions['torch']} sees no GPU, so nothing was checked. --cpu tries the script")
    elif not cpu and "NCCL" not in versions:
        problems.append(f"torch {versions['torch']} was built without NCCL")
    if "numpy" not in versions:
        problems.append("NumPy is not installed")
    if "xxhash" not in versions:
        python = "{}.{}".format(*sys.version_info)
        problems.append(_WITHOUT_XXHASH.format(python=python, platform=f"manylinux2014_{platform.machine()}"))
    if problems:
        raise UnfitError("\n".join(problems))
    return Machine(tuple(found["gpus"]), versions, command, environment)
