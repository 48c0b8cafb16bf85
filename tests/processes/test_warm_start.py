"""A forked worker is as good as a fresh one, or else workers start cold."""

import json
import os
import sys

import pytest
from support.launching import launch, write_script

pytestmark = pytest.mark.fresh_workers

COLD = "starting workers cold, which is slower: "
PREAMBLE = "import json, os, sys\nwarm = 'torch' in sys.modules\n"
TELL = "\nos.write(1, (json.dumps([os.environ['RANK'], warm, facts]) + '\\n').encode())\n"


def run(directory, body, *flags, ranks=1, **options):
    script = write_script(directory, PREAMBLE + body + TELL)
    result = launch(directory, f"--nproc-per-node={ranks}", *flags, script, **options).succeeded()
    return result, [found[1:] for found in sorted(map(json.loads, result.stdout.splitlines()))]


@pytest.mark.fresh
def test_forked_ranks_have_their_own_random_numbers_and_rank(tmp_path):
    body = """
import random, numpy, torch, torchmetrics
from lightning.pytorch.utilities import rank_zero_only
facts = [torch.rand(1).item(), numpy.random.rand(), random.random(), rank_zero_only.rank,
         torchmetrics.utilities.prints.rank_zero_only.rank]
"""
    result, (first, second) = run(tmp_path, body, ranks=2)
    assert first[0] and second[0] and COLD not in result.stderr
    assert all(a != b for a, b in zip(first[1], second[1], strict=True))
    assert (first[1][3:], second[1][3:]) == ([0, 0], [1, 1])


def test_stdin_exit_handlers_threads_and_spawned_loader_workers(tmp_path):
    script = """
        import atexit, sys, threading
        warm = "torch" in sys.modules
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 3
            def __getitem__(self, index): return index * index

        if __name__ == "__main__":
            atexit.register(print, "exit handler")
            threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
            loader = torch.utils.data.DataLoader(Squares(), 3, num_workers=1, multiprocessing_context="spawn")
            threaded = (torch.ones(300, 300) @ torch.ones(300, 300)).mean().item()
            print(warm, input(), next(iter(loader)).tolist(), threaded)
    """
    with open(write_script(tmp_path, "typed\n", "input.txt")) as stdin:
        result = launch(tmp_path, write_script(tmp_path, script), stdin=stdin).succeeded()
    assert result.stdout.splitlines() == ["True typed [0, 1, 4] 300.0", "thread", "exit handler"]


@pytest.mark.parametrize(
    "setting",
    [
        "os.environ['OMP_NUM_THREADS'] = '1'",
        "import settings",
        pytest.param("os.environ['OMP_' + 'NUM_THREADS'] = '1'", marks=pytest.mark.slow),
    ],
)
def test_a_variable_that_the_script_sets_before_its_imports_counts(tmp_path, setting):
    write_script(tmp_path, "import os\nos.environ.update(OMP_NUM_THREADS='1')", "settings.py")
    result, ranks = run(
        tmp_path, f"{setting}\nimport torch\nfacts = torch.get_num_threads()", env={"OMP_NUM_THREADS": "2"}
    )
    assert ranks == [[False, 1]]
    assert result.stderr.count(COLD) == 1 and "OMP_NUM_THREADS" in result.stderr


@pytest.mark.parametrize("name", ["'PANDAS_COPY_ON_WRITE'", "'PANDAS_' + 'COPY_ON_WRITE'"], ids=["scanned", "computed"])
@pytest.mark.slow
def test_a_variable_that_is_set_between_two_imports_counts_for_the_second(tmp_path, name):
    result, ranks = run(tmp_path, f"import torch\nos.environ[{name}] = '1'\nimport pandas\nfacts = None")
    assert ranks == [[False, None]]
    assert result.stderr.count(COLD) == 1 and "PANDAS_COPY_ON_WRITE" in result.stderr


def test_harmless_variables_and_the_users_modules_leave_the_start_warm(tmp_path):
    write_script(tmp_path, "import os\nPID = os.getpid()", "project/mine.py")
    write_script(tmp_path, "", "project/sympy/data.txt")
    write_script(tmp_path, "raise ImportError", "too_late/numpy.py")
    body = """
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "project"))
import torch, mine
getattr(sys.path, "insert")(0, "too_late")
import numpy, sympy
os.environ["OMP_NUM_THREADS"] = "5"
facts = mine.PID == os.getpid()
"""
    assert run(tmp_path, body)[1] == [[True, True]]


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "started a thread"),
        ("import os; RANK = os.environ.get('RANK')", "library reads RANK when it is imported"),
        ("import sys, os; 'template' in ' '.join(sys.orig_argv) and os._exit(5)", "the template ended with status 5"),
    ],
    ids=["thread", "rank", "crash"],
)
def test_a_preloaded_module_that_fails_the_audit(tmp_path, library, reason):
    write_script(tmp_path, library, "site/library.py")
    body = "import library\nfacts = getattr(library, 'RANK', os.environ['RANK'])"
    result, ranks = run(tmp_path, body, "--preload=library", ranks=2, env={"PYTHONPATH": str(tmp_path / "site")})
    assert ranks == [[False, "0"], [False, "1"]]
    assert result.stderr.count(COLD) == 1 and reason in result.stderr


def test_the_scripts_own_module_is_not_hidden_by_a_preloaded_one(tmp_path):
    write_script(tmp_path, "OWN = True", "sympy.py")
    result, ranks = run(tmp_path, "import sympy, torch\nfacts = sympy.OWN")
    assert ranks == [[False, True]] and "its own `sympy`" in result.stderr


SLOW = pytest.mark.slow
UNSEEN = "getattr(sys.path, 'insert')(0, 'vendor')\n"
MAKES = "os.mkdir('made'); open('made/sympy.py', 'w').write('OWN = True'); sys.path.insert(0, 'made')\n"
IMPORT = "import sympy\nfacts = hasattr(sympy, 'OWN')"
GROUP = "import torch.distributed as dist\ndist.init_process_group('gloo')\n"


@pytest.mark.parametrize(
    ("body", "warm", "starts"),
    [
        (f"import torch\nsys.path.insert(0, 'vendor')\n{IMPORT}", False, 1),
        (f"import torch\n{UNSEEN}{IMPORT}", False, 2),
        pytest.param(f"{MAKES}import torch\n{IMPORT}", False, 1, marks=SLOW),
        pytest.param(f"{GROUP}{UNSEEN}{IMPORT}", True, 1, marks=SLOW),
        pytest.param(f"import site; site.addsitedir('vendor')\nimport torch\n{IMPORT}", False, 2, marks=SLOW),
        pytest.param(f"{UNSEEN}import torch\nfacts = torch.hub.tqdm == 'own'", False, 2, marks=SLOW),
        pytest.param(
            f"{UNSEEN}import importlib\nfacts = importlib.import_module('sympy').OWN\nimport torch",
            False,
            2,
            marks=SLOW,
        ),
        pytest.param(
            "sys.modules['tqdm'] = None\nimport torch\nfacts = not hasattr(torch.hub.tqdm, 'pandas')",
            False,
            1,
            marks=SLOW,
        ),
        pytest.param(
            "sys.modules['tq' + 'dm'] = None\nimport torch\nfacts = not hasattr(torch.hub.tqdm, 'pandas')",
            False,
            2,
            marks=SLOW,
        ),
    ],
    ids=["scanned", "computed", "made", "late", "pth", "transitive", "by name", "seeded", "seeded unseen"],
)
def test_the_scripts_own_copy_of_a_preloaded_module_wins(tmp_path, body, warm, starts):
    write_script(tmp_path, "OWN = True", "vendor/sympy.py")
    write_script(tmp_path, "import sys; sys.path.insert(0, 'vendor')", "vendor/first.pth")
    if "hub.tqdm ==" in body:
        write_script(tmp_path, "tqdm = 'own'", "vendor/tqdm.py")
    result, ranks = run(tmp_path, f"print('begun', file=sys.stderr)\n{body}")
    assert ranks == [[warm, True]]
    assert (result.stderr.count("begun"), result.stderr.count(COLD)) == (starts, 1)


def test_python_exec_is_honoured(tmp_path):
    python = write_script(tmp_path, f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n', "python")
    python.chmod(0o755)
    assert run(tmp_path, "facts = os.environ['WRAPPED']", env={"PYTHON_EXEC": os.fspath(python)})[1] == [[False, "yes"]]


STANDBYS = """
    import os, random, select, signal, sys, time, torch
    from pathlib import Path

    attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
    descriptors = len(os.listdir("/proc/self/fd"))
    facts = attempt, rank, os.getpid(), os.getsid(0), descriptors, torch.rand(1).item(), random.random()
    with open("facts", "a") as file:
        print(*facts, file=file)
    torch.distributed.init_process_group("gloo")
    torch.optim.SGD([torch.zeros(1)]).step()
    while attempt in (1, 2) and rank == 0:
        forks = Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split()
        standbys = [pid for pid in forks if os.getsid(int(pid)) != int(pid)]
        if len(standbys) == 2 and ") S " in Path(f"/proc/{os.getppid()}/stat").read_text():  # it has told the agent
            if attempt == 2:
                signal.pidfd_send_signal(victim := os.pidfd_open(int(standbys.pop())), signal.SIGKILL)
                select.select([victim], [], [])
            Path(f"standbys-{attempt + 1}").write_text(" ".join(standbys))
            break
        time.sleep(0.05)
    torch.distributed.barrier()
    assert attempt == 3 or rank, "planted"
"""


@pytest.mark.slow
def test_a_standby_is_a_worker_like_any_other_and_one_that_died_is_replaced(tmp_path):
    launch(tmp_path, "--nproc-per-node=2", "--max-restarts=3", write_script(tmp_path, STANDBYS)).succeeded()
    lines = sorted(line.split() for line in (tmp_path / "facts").read_text().splitlines())
    attempts, ranks, pids, sessions, descriptors, *numbers = zip(*lines, strict=True)
    assert ("".join(attempts), "".join(ranks)) == ("00112233", "01010101")
    assert set((tmp_path / "standbys-2").read_text().split()) == set(pids[4:6])
    assert (tmp_path / "standbys-3").read_text() in pids[6:]
    assert sessions == pids and len(set(descriptors)) == 1 and all(len(set(drawn)) == 8 for drawn in numbers)


PROTECTED = """
    import os, time, torch
    from pathlib import Path
    from safelaunch.handlers import protect

    guard = protect(model=torch.nn.Linear(1, 1))
    guard.commit()
    while not guard.resumed:
        if len(Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split()) == 2:
            raise ValueError("planted")
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_a_protected_job_has_a_standby_before_its_first_failure_with_no_flag(tmp_path):
    result = launch(tmp_path, write_script(tmp_path, PROTECTED), env={"SAFELAUNCH_LEARN_AFTER": "0"}).succeeded()
    assert "planted" in result.stderr
