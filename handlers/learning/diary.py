"""A worker's notes on the installed modules that it had to import itself."""

from __future__ import annotations

import os
import threading
import time
from importlib.machinery import ModuleSpec

from safelaunch.lessons import Imported

from .installed import may_be_installed
from .likeness import likeness
from .python_adapter import around_each_load, raw_environment, uncompiled

_WORTH_SECONDS = 0.05  # of imports. With less, a restart would gain nothing that shows


class Diary:
    def __init__(self, template: dict[bytes, bytes], learned: bool) -> None:
        """`template` has the variables of the process from which this one was forked, and which may have `learned`."""
        self._worth = 0.0 if learned else _WORTH_SECONDS  # what it has learned may turn out wrong
        self._template = self._environment = template
        self._variables: set[bytes] = set()
        self._told = 0  # how many of those
        self._likenesses: dict[str, str] = {}
        self._begun: dict[str, float] = {}
        self._reached_own: set[str] = set()  # those whose import ran a module of the user's
        self._seconds = 0.0
        self._lock = threading.RLock()
        self._pid = os.getpid()
        around_each_load(self._begin, self._end)

    def _begin(self, spec: ModuleSpec) -> None:
        if os.getpid() != self._pid or spec.name.startswith("safelaunch."):
            return
        with self._lock:
            if may_be_installed(spec):
                self._note_variables()
                self._likenesses[spec.name] = ""
                self._begun[spec.name] = time.monotonic()
            else:  # a plug-in, which the template may not even find
                self._reached_own.update(self._begun)

    def _end(self, spec: ModuleSpec, module: object) -> None:
        if os.getpid() != self._pid or spec.name not in self._begun:
            return
        to_learn = module is not None and spec.name not in self._reached_own
        found = uncompiled(lambda: likeness(spec, module)) if to_learn else ""
        with self._lock:
            self._likenesses[spec.name] = found
            began = self._begun.pop(spec.name)
            if not self._begun:
                self._seconds += time.monotonic() - began

    def _note_variables(self) -> None:
        if raw_environment() != self._environment:
            self._environment = raw_environment().copy()
            self._variables |= {name for name, _ in self._environment.items() ^ self._template.items()}

    def news(self) -> Imported | None:
        """What has not been told yet, unless an import is going on."""
        with self._lock:
            self._note_variables()
            if (
                self._begun
                or self._seconds < self._worth
                or not (self._likenesses or len(self._variables) > self._told)
            ):
                return None
            likenesses, self._likenesses = self._likenesses, {}
            self._told = len(self._variables)
            return Imported(likenesses, tuple(map(os.fsdecode, self._variables)))


_diary: Diary | None = None


def begin(template: dict[bytes, bytes], learned: bool) -> None:
    global _diary
    _diary = Diary(template, learned)


def news() -> Imported | None:
    return _diary.news() if _diary is not None else None
