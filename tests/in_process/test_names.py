"""Names that are written in strings, and so would fail silently after a move; and names that the core must not know."""

import importlib
import importlib.util
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from safelaunch import entry, versions
from safelaunch.frameworks import frameworks
from safelaunch.handlers import ResumableLoader, barrier
from safelaunch.handlers.control import groups_adapter
from safelaunch.handlers.failure import faults
from safelaunch.handlers.startup import bootstrap, warm
from safelaunch.launcher.diagnosis import failures

ROOT = Path(__file__).parents[2]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("safelaunch", "launcher", "handlers")
    for path in (ROOT / folder).rglob("*.py")
}


def test_the_core_names_no_framework():
    words = {word for framework in frameworks() for word in (framework.name, *framework.packages)} | {"fabric"}
    naming_one = rf"(?<!c)(?!trlimit)({'|'.join(words)})"  # Ctrl-C and setrlimit name none
    naming = {
        file: lines
        for file, text in SOURCES.items()
        if not file.startswith(("handlers/integrations/", "handlers/lightning_entry.py"))
        and (lines := [line for line in text.lower().splitlines() if re.search(naming_one, line)])
    }
    assert naming.keys() == {"handlers/__init__.py"}
    assert all("safelaunchcallback" in line for line in naming["handlers/__init__.py"])


def test_a_cold_worker_imports_no_library_before_its_script():
    code = (
        "import sys, safelaunch.handlers.startup.bootstrap as bootstrap\n"
        "for framework in bootstrap.frameworks(): framework.install(2)\n"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not warm.HEAVY.intersection(modules)


def test_every_module_of_ours_that_a_string_names_exists():
    pattern = re.compile(r"""["'](safelaunch\.(?:handlers|launcher)[\w.]*\w)["']""")
    named = {name for text in SOURCES.values() for name in pattern.findall(text)}
    assert named >= set(warm._OURS)
    assert not [name for name in named if importlib.util.find_spec(name) is None]


def test_what_the_template_preloads_and_repairs_exists():
    importlib.import_module("lightning.pytorch")
    preloads = [name for framework in frameworks() for name in framework.preloads() if name.startswith("safelaunch")]
    assert all(map(importlib.util.find_spec, preloads))
    assert all(hasattr(importlib.import_module(name).rank_zero_only, "rank") for name in warm._RANK_ZERO_MODULES)


@pytest.mark.parametrize("module", ["template", "bootstrap"])
def test_the_modules_that_the_agent_starts_exist(module):
    (name,) = re.findall(r"__import__\('(.*?)'", entry._START.format(module=module))
    assert callable(importlib.import_module(name).main)


def test_the_files_that_tracebacks_leave_out_exist():
    files = [str(path) for path in Path(faults._HANDLERS).rglob("*.py")]
    assert set(files) >= faults._BOOTSTRAP_FILES
    assert all(any(file.startswith(start) for file in files) for start in faults._WRAPPER_FILES)
    assert all(any(file.endswith(f"/{name[1:]}.py") for file in files) for name in versions._PASSING_IMPORTS_ON)


def test_the_functions_that_a_crash_dump_leaves_out_exist():
    for mark in failures._OUR_THREADS:
        name = mark.split()[1]
        owner = inspect.getsource(importlib.import_module("multiprocessing.queues"))
        assert any(f"def {name}(" in text for text in (owner, *(t for f, t in SOURCES.items() if "handlers/" in f)))
    frame = f'  File "{bootstrap.__file__}", line 1 in {bootstrap._execute.__name__}'
    assert failures.tidy_stack(f"Current thread\n{frame}") == "Current thread\n"


def test_a_rank_in_our_barrier_is_seen_to_wait():
    class Frame:
        f_globals, f_code = barrier.__globals__, barrier.__code__

    assert groups_adapter.waiting_in([Frame]) == "barrier"


def test_a_sampler_that_an_earlier_release_pickled_still_loads():
    sampler = DistributedSampler(range(4), num_replicas=1, rank=0)
    ResumableLoader(DataLoader(range(4), sampler=sampler))
    home = f"{type(sampler.set_epoch).__module__}\nEpochSetter".encode()
    data = pickle.dumps(sampler, 2)
    assert home in data
    loaded = pickle.loads(data.replace(home, b"safelaunch.handlers.batches\nEpochSetter"))
    loaded.set_epoch(3)
    assert loaded.epoch == 3
