"""The template learns what the workers import, and a fork of it still sees and does what a fresh process would."""

import json
import os
import signal

import pytest
from support.launching import RunningLauncher, await_exit, write_script

pytestmark = pytest.mark.slow

# Each has a VALUE, which the script reports.
LEARNED = {
    "plain/__init__": "import time; time.sleep(0.1)\nfrom .part import part\nVALUE = part()",  # worth a lesson
    "plain/part": "def part(): return 1",
    "plain/late": "VALUE = 2",
    "settings": "VALUE = LEVEL = MODE = 0\nPLUGINS, OPTIONS = [], {}\ndef scale(): return 1",
    "filtering": "import warnings; warnings.filterwarnings('ignore', 'of filtering'); VALUE = 3",
    "unseeded": "import random; GENERATOR = random.Random(); VALUE = 4",
    "generators": "import numpy, torch; ALL = numpy.random.rand.__self__, torch.default_generator; VALUE = 6",
    "logs": "import logging; HANDLER = logging.StreamHandler(); VALUE = 7",
    "spaced/inner": "VALUE = 8",  # of a namespace package
    "aliased": "import sys; sys.modules['alias'] = sys.modules[__name__]; VALUE = 5",
}
# The first attempt gives no cause to doubt these. The second does.
OUTDATED = {
    "reads_later": "import os; VALUE = os.environ.get('SET_LATER')",
    "above_reads_later": "from reads_later import VALUE",
    "set_later": "import settings; VALUE = settings.MODE",
    "patched_later": "from textwrap import fill; VALUE = fill is len",
    "takes_our_patch": "from torch.distributed import init_process_group as f; VALUE = 'handlers' in repr(f.__code__)",
    "takes_table": "import settings; from settings import OPTIONS; VALUE = OPTIONS is settings.OPTIONS",
    "edited": "VALUE = 'old'",
}
IN_A_TRIAL = "import os, sys\nVALUE = 0\nif 'program' not in sys.modules: "
REFUSED = {
    "reads_rank": ("import os; VALUE = int(os.environ.get('RANK', 0)) >= 0", "it reads RANK"),
    "reads_variable": ("import os; VALUE = 'SET_FIRST' in os.environ", "it reads SET_FIRST"),
    "asks_group": ("import torch.distributed as d; VALUE = d.is_initialized() and d.get_rank() > 5", "process group"),
    "takes_setting": ("import settings; VALUE = getattr(settings, 'LEV' + 'EL')", "did not come out"),
    "takes_dtype": ("import torch; TABLE = torch.ones(2); VALUE = 0", "did not come out"),
    "patches": ("import textwrap; textwrap.shorten = len; VALUE = 0", "it changes textwrap.shorten"),
    "patches_class": ("import torch; torch.nn.Linear.extra = VALUE = 1", "Linear.extra"),
    "patches_learned": ("import settings; settings.scale = lambda: 2; VALUE = 0", "it changes settings.scale"),
    "registers": ("import settings; settings.PLUGINS.append('one'); VALUE = 0", "it changes settings.PLUGINS"),
    "sets_flag": ("import torch; torch.set_num_threads(1); VALUE = 0", "set_num_threads"),
    "sets_variable": ("import os; os.environ['EXPORTED'] = '1'; VALUE = 0", "putenv"),
    "draws": ("import torch; torch.rand(1); VALUE = 0", "random numbers"),
    "seeds_own": ("import random, time; OWN = random.Random(time.time()); VALUE = 0", "it seeds"),
    "replaces": ("import sys, types; sys.modules['quopri'] = types.ModuleType('other'); VALUE = 0", "it replaces"),
    "prints": ("import sys; print('greeting', file=sys.stderr); VALUE = 0", "it prints"),
    "writes": ("with open('written', 'a') as f: f.write('x')\nVALUE = 0", "outside its process"),
    "exits_later": ("import atexit; atexit.register(len, ''); VALUE = 0", "exit handler"),
    "threads": ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start(); VALUE = 0", "thread"),
    "crashes": (IN_A_TRIAL + "import ctypes; ctypes.string_at(0)", "ended the process"),
    "raises": (IN_A_TRIAL + "raise SystemExit", "did not come out"),
}
# These are never tried, or go with what they import.
PASSED_OVER = {
    "above_threads": "import plain, threads; VALUE = 0",
    "above_own": "import on_path; VALUE = 0",
    "loads_plugin": "import contextlib\nwith contextlib.suppress(ImportError): __import__('beside_script')\nVALUE = 0",
    "from_a_folder": "VALUE = 0",
    "seeds_numpy": "import numpy, time; OWN = numpy.random.default_rng(time.time_ns()); VALUE = 0",
    "seeds_torch": "import torch; OWN = torch.Generator(); OWN.seed(); VALUE = 0",
    "keeps_rank": "import program; VALUE = program.rank",
}

SCRIPT = """
    import importlib, json, os, sys, textwrap, warnings
    import torch
    import torch.distributed as dist

    sys.modules["program"] = sys.modules[__name__]
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    names, ran = json.loads(sys.argv[1]), set()
    sys.addaudithook(lambda event, args: event == "exec" and ran.add(getattr(args[0], "co_filename", "")))
    dist.init_process_group("gloo")

    def view():
        return {
            "modules": sorted(name for name in (*names, "alias", "plain.part") if name in sys.modules),
            "members": sorted(name for name in vars(sys.modules.get("plain", os.path)) if name in ("late", "part")),
            "filter": any("of filtering" in str(item) for item in warnings.filters),
            "patches": [textwrap.shorten is len, hasattr(torch.nn.Linear, "extra"), "EXPORTED" in os.environ],
            "settings": (found := sys.modules.get("settings")) and [found.scale(), len(found.PLUGINS)],
        }

    views, values = [view()], {}
    import settings
    settings.LEVEL, os.environ["SET_FIRST"] = 7, "1"
    if attempt:
        settings.OPTIONS = {}  # equal to the one before, and not the same
        settings.MODE, os.environ["SET_LATER"], textwrap.fill = 8, "9", len
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for name in names:
        if name != "one_rank" or rank:
            values[name] = importlib.import_module(name).VALUE
        views.append(view())
    files = {name: sys.modules[name].__file__ for name in values}
    facts = {"views": views, "values": values, "random": torch.rand(1).item(), "parent": os.getppid()}
    facts |= {"ran": [name for name in values if files[name] in ran], "own": sys.modules["unseeded"].GENERATOR.random()}
    with open(f"facts-{attempt}-{rank}", "w") as file:
        json.dump(facts, file)
    torch.optim.SGD([torch.zeros(1)]).step()
    dist.barrier()
    os.write(1, b"trained\\n")
    if rank == 0:
        with open("orders") as orders:
            assert not orders.read(), "planted"
    dist.barrier()
"""


def start(directory, modules, *names):
    for name, text in modules.items():
        write_script(directory, text, f"site-packages/{name}.py")
    os.mkfifo(directory / "orders")
    names = [*(name.replace("/__init__", "").replace("/", ".") for name in modules if name != "plain/part"), *names]
    path = f"{directory}/site-packages:{directory}/project"
    arguments = ["--nproc-per-node=2", "--max-restarts=3", "--run-dir=run", write_script(directory, SCRIPT)]
    return RunningLauncher(directory, [*arguments, json.dumps(names)], env={"PYTHONPATH": path, **AT_ONCE})


AT_ONCE = {"SAFELAUNCH_LEARN_AFTER": "0"}


def facts(job, attempt):
    job.await_output("trained", 2 * (attempt + 1))
    return [json.loads((job.directory / f"facts-{attempt}-{rank}").read_text()) for rank in range(2)]


def lesson(job):
    job.await_event("template_learned")
    (log,) = job.directory.glob("run/events/*.jsonl")
    return next(json.loads(line) for line in log.read_text().splitlines() if "template_learned" in line)


def test_each_module_is_learned_only_if_no_worker_could_tell(tmp_path):
    write_script(tmp_path, "VALUE = 0", "project/on_path.py")
    write_script(tmp_path, "", "beside_script.py")
    write_script(tmp_path, '{"dir_info": {}}', "site-packages/mine-1.dist-info/direct_url.json")
    write_script(tmp_path, "from_a_folder.py,,", "site-packages/mine-1.dist-info/RECORD")
    refused = {name: text for name, (text, _) in REFUSED.items()}
    modules = {**LEARNED, **OUTDATED, **refused, **PASSED_OVER, "one_rank": "VALUE = 0"}
    with start(tmp_path, modules, "on_path") as job:
        fresh, reasons = facts(job, 0), lesson(job)["refused"]
        assert not {name: reasons.get(name) for name, (_, why) in REFUSED.items() if why not in reasons.get(name, "")}
        write_script(tmp_path, "VALUE = 'newer'", "site-packages/edited.py")
        (tmp_path / "orders").write_text("fail")
        forked = facts(job, 1)
        (tmp_path / "orders").write_text("")
        result = job.wait().succeeded()

    learned = {
        "plain",
        "plain.late",
        "settings",
        "filtering",
        "unseeded",
        "generators",
        "logs",
        "spaced.inner",
        "aliased",
    }
    changed = {"reads_later": "9", "above_reads_later": "9", "set_later": 8, "patched_later": True, "edited": "newer"}
    for first, second in zip(fresh, forked, strict=True):
        assert set(first["ran"]) == set(first["values"])
        assert set(second["ran"]) == set(first["values"]) - learned
        assert (second["views"], second["random"]) == (first["views"], first["random"])
        assert second["values"] == first["values"] | changed
    assert forked[0]["own"] != forked[1]["own"]
    assert (tmp_path / "written").read_text() == "xxxx" and result.stderr.count("greeting") == 4
    assert "cold" not in result.stderr


def test_a_restart_waits_for_no_lesson_and_outlives_the_learned_template(tmp_path):
    os.mkfifo(tmp_path / "gate")
    with start(tmp_path, {**LEARNED, "hangs": IN_A_TRIAL + "open('gate').read(); os._exit(0)"}) as job:
        first = facts(job, 0)[0]
        with open(tmp_path / "gate", "w"):  # a trial is in that import for as long as this is open
            (tmp_path / "orders").write_text("fail")
            assert facts(job, 1)[0]["ran"] == first["ran"]
        assert list(lesson(job)["refused"]) == ["hangs"]
        (tmp_path / "orders").write_text("fail")
        third = facts(job, 2)[0]
        assert third["ran"] == ["hangs"] and third["parent"] != first["parent"]

        os.kill(third["parent"], signal.SIGKILL)
        await_exit([third["parent"]])
        (tmp_path / "orders").write_text("fail")
        last = facts(job, 3)[0]
        assert (last["ran"], last["parent"]) == (first["ran"], first["parent"])
        (tmp_path / "orders").write_text("")
        assert "cold" not in job.wait().succeeded().stderr
        assert not job.processes()


def test_a_restart_that_fails_before_it_trains_is_not_tried_again_with_what_was_learned(tmp_path):
    once = """
        import ctypes, os
        VALUE = os.environ.get("SET_LATER")  # so the second attempt imports it anew
        assert not ctypes.CDLL(None).getenv(b"UNSEEN"), "a second import in one process"
        ctypes.CDLL(None).setenv(b"UNSEEN", b"1", 1)
    """
    with start(tmp_path, {**LEARNED, "once": once}) as job:
        first = facts(job, 0)[0]
        assert not lesson(job)["refused"]
        (tmp_path / "orders").write_text("fail")
        job.await_output("trained", 4)
        (tmp_path / "orders").write_text("")
        assert "a second import" in job.wait().succeeded().report(1)["root_cause"]["message"]
    assert json.loads((tmp_path / "facts-2-0").read_text())["parent"] == first["parent"]


def test_a_preloaded_library_that_a_learned_module_runs_again_is_not_taken_for_the_scripts_own(tmp_path):
    again = """
        import importlib.util, sys, time
        time.sleep(0.1)  # worth a lesson
        sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
        sys.modules["timm"].__loader__.exec_module(sys.modules["timm"])
    """
    script = """
        import os, torch
        import above
        import timm
        torch.optim.SGD([torch.zeros(1)]).step()
        print("trained", os.getppid(), timm is above.first, flush=True)
        assert not open("orders").read(), "planted"
    """
    above = "import timm as first; __import__(first.__name__ + '.again')"  # which the scan cannot see
    for name, text in ("timm/__init__", ""), ("timm/again", again), ("above", above):
        write_script(tmp_path, text, f"site-packages/{name}.py")
    os.mkfifo(tmp_path / "orders")
    arguments = ["--max-restarts=1", "--run-dir=run", write_script(tmp_path, script)]
    with RunningLauncher(tmp_path, arguments, env={"PYTHONPATH": f"{tmp_path}/site-packages", **AT_ONCE}) as job:
        job.await_output("trained")
        assert not lesson(job)["refused"]
        (tmp_path / "orders").write_text("fail")
        job.await_output("trained", 2)
        (tmp_path / "orders").write_text("")
        result = job.wait().succeeded()
    (_, first_parent, first_same), (_, parent, same) = map(str.split, result.stdout.splitlines())
    assert parent != first_parent and first_same == same == "False"
    assert "cold" not in result.stderr
