"""The examiners of a trial: what a module does to the process, to the world and to other modules as it is imported."""

from __future__ import annotations

import contextlib
import mmap
import os
import random
import re
import sys
from collections.abc import Callable, Collection
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType
from typing import Any

from ..startup.audit import has_gpu, other_threads
from .likeness import PLAIN, namespace_of
from .python_adapter import exit_handlers, process_groups, raw_environment
from .reserve import reachable
from .study import Study, is_found_again, is_ours
from .tables import ABSENT, Edit, LiveTable, Path, Tables

# Audit events. A trial is stopped before any of them, so learning changes nothing outside its own process.
_OUTWARD = frozenset(
    {"subprocess.Popen", "socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "sqlite3.connect"}
    | {f"os.{name}" for name in ("system", "exec", "fork", "forkpty", "posix_spawn", "kill", "killpg", "remove")}
    | {f"os.{name}" for name in ("rename", "rmdir", "mkdir", "link", "symlink", "truncate", "chmod", "chown", "utime")}
)
_INWARD = frozenset({"os.chdir", "os.putenv", "os.unsetenv", "resource.setrlimit", "sys.addaudithook", "sys.settrace"})
# Native functions, by module, whose effect or answer belongs to one process and one moment.
_PROCESS_CALLS = {
    "posix": re.compile("getp?pid|umask|nice|set.*|sched_.*affinity|register_at_fork|getcwdb?|urandom"),
    "_signal": re.compile("signal|alarm|setitimer|pthread_sigmask|set_wakeup_fd"),
    "sys": re.compile("set.*"),
    "gc": re.compile("disable|enable|set_.*|freeze"),
    "faulthandler": re.compile(".*"),
    "_socket": re.compile("setdefaulttimeout"),
}
_SEED = random.Random.seed.__code__
_TORCH_SETTERS = re.compile("(.*_)?set_.*")
# What the standard library remembers on behalf of any module, and no other module can come upon.
_CACHES = (
    *("sys.path_importer_cache", "sys.meta_path", "_warnings.filters", "warnings.filters", "time.tzname"),
    *("re.", "typing.", "linecache.", "encodings.", "sysconfig.", "platform.", "zipimport.", "regex._main._"),
    *("logging._handlerList", "logging._at_fork_reinit_lock_weakset", "logging.Logger.manager.loggerDict"),
)
_CACHE_NAMES = frozenset({"_cache", "_value2member_map_", "__slotnames__", "__warningregistry__"})


class ProcessConduct:
    """Refuses a module that leaves the process other than it found it, or asks which process this is."""

    def __init__(self, study: Study, variables: Collection[str], output: int) -> None:
        """`output` is the file behind stdout and stderr."""
        self._study, self._variables, self._groups = study, variables, process_groups()
        self._probes: dict[str, Callable[[], object]] = {
            "it starts a thread": lambda: len(other_threads()),
            "it initializes the GPU": has_gpu,
            "it prints": lambda: os.fstat(output).st_size,
            "it keeps a file open": lambda: len(os.listdir("/proc/self/fd")),
            "it changes the environment": lambda: dict(raw_environment()),
            "it draws random numbers, or seeds them": _generators,
        }
        self._seen = {reason: probe() for reason, probe in self._probes.items()}
        self._handlers = exit_handlers()

    def watch(self) -> None:
        """For the rest of the process's life."""
        sys.addaudithook(self._audit)

    def turn(self, ending: str | None) -> None:
        sys.setprofile(None)
        for reason, probe in self._probes.items():
            if (found := probe()) != self._seen[reason]:
                self._seen[reason] = found
                self._study.refuse(reason)
        handlers, self._handlers = self._handlers, exit_handlers()
        if handlers != self._handlers and not self._study.for_heavy_library:
            self._study.refuse("it registers an exit handler")
        file = str(namespace_of(sys.modules.get(ending or "")).get("__file__"))
        if file.endswith(tuple(EXTENSION_SUFFIXES)) and (variable := _named_in(file, self._variables)):
            self._study.refuse(f"its native code may read {variable}, which a worker has another value for")

    def follow_calls(self) -> None:
        """Until the next turn."""
        sys.setprofile(self._called)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _OUTWARD or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._stop(event, arguments[0] if arguments else None)
        elif event in _INWARD:
            self._study.refuse(f"it calls {event}")

    def _stop(self, event: str, target: Any) -> None:
        harmless = (event == "os.mkdir" and os.path.isdir(target)) or (event == "open" and target == os.devnull)
        if self._study.current is not None and not harmless:
            raise self._study.bar(f"it acts outside its process ({event})")

    def _called(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if frame.f_globals is self._groups:
                self._study.refuse("it asks for the process group")
            elif frame.f_code is _SEED and frame.f_locals["a"] is not None and not self._study.for_heavy_library:
                self._study.refuse("it seeds a generator, perhaps with the time or the rank")
        elif event == "c_call" and type(module := function.__module__) is str:
            if module.startswith("torch") and _TORCH_SETTERS.fullmatch(function.__name__):
                if not self._study.for_heavy_library:
                    self._study.refuse(f"it calls torch's {function.__name__}")
            elif (calls := _PROCESS_CALLS.get(module)) and calls.fullmatch(function.__name__):
                caller = frame.f_globals.get("__name__", "")
                if not self._study.for_heavy_library and not caller.startswith(("safelaunch.", "logging", "_frozen")):
                    self._study.refuse(f"it calls {function.__name__}")


def _generators() -> object:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    of_numpy = numpy.get_state() if hasattr(numpy, "get_state") and numpy else None
    return (
        random.getstate(),
        of_numpy and (of_numpy[1].tobytes(), of_numpy[2:]),
        torch.get_rng_state().tolist() if hasattr(torch, "get_rng_state") and torch else None,
    )


def _named_in(file: str, variables: Collection[str]) -> str | None:
    """No watch sees what native code reads, but the name has to be in its file."""
    with contextlib.suppress(OSError, ValueError), open(file, "rb") as opened:
        content = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
        with content:
            return next((name for name in variables if content.find(b"\0%s\0" % os.fsencode(name)) >= 0), None)
    return None


class ConductToOthers:
    """Refuses a module that patches another, or registers something with it.

    Looking at every table after every module would take minutes. So a trial looks at all of them once, at its end, and
    the next trial watches those that had changed.
    """

    def __init__(self, study: Study, tables: Tables, watched: Collection[Path]) -> None:
        self._study, self._tables, self._paths = study, tables, watched
        self._watched = self._among(tables.all)
        self._doubts: list[tuple[str, Edit]] = []

    def _among(self, tables: list[LiveTable]) -> list[LiveTable]:
        return [table for table in tables if table.path in self._paths]

    def turn(self, ending: str | None) -> None:
        name, heavy = self._study.current, self._study.for_heavy_library
        for edit in (edit for table in self._watched for edit in table.edits()):
            if name is not None and not _is_harmless(edit) and not (heavy and _only_adds(edit, name)):
                self._doubts.append((name, edit))
        if ending is not None:
            self._watched += self._among(self._tables.add([ending]))

    def conclude(self) -> set[Path]:
        """Returns the tables that changed and were not watched."""
        kept = self._study.kept
        brought: dict[str, set[str]] = {}
        for name, edit in self._doubts:
            owner = edit.path[0]
            if owner not in brought:
                brought[owner] = reachable([owner], lambda found: kept[found].imports if found in kept else ())
            if name not in brought[owner]:  # or nobody could see the one without the other
                what = ".".join((*edit.path, edit.key) if type(edit.key) is str else edit.path)
                self._study.refuse(f"it changes {what}", name)
        unwatched = (table for table in self._tables.all if table.path not in self._paths)
        return {table.path for table in unwatched if not all(map(_is_harmless, table.edits()))}


def _is_harmless(edit: Edit) -> bool:
    owner, key = edit.path[0], edit.key
    if len(edit.path) == 1 and edit.old is ABSENT and is_found_again(owner, sys.modules.get(owner), key):
        return True
    names = (*edit.path, key) if type(key) is str else edit.path
    if ".".join(names).startswith(_CACHES) or not _CACHE_NAMES.isdisjoint(names):
        return True
    # A logger gets a nearer parent. Our own hooks on imports are in place, or gone.
    return (type(key) is str and key == "parent" and type(edit.new).__module__ == "logging") or is_ours(edit.new)


def _only_adds(edit: Edit, name: str) -> bool:
    """The heavy libraries register their classes and operators with torch and with one another, and that we allow."""
    if edit.path[:2] == ("logging", "root") or edit.new is ABSENT:
        return False
    own = edit.path[0].partition(".")[0] == name.partition(".")[0]
    return edit.old is ABSENT or edit.old is None or (own and type(edit.old) in PLAIN)
