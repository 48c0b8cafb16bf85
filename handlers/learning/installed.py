"""Tells installed modules from the user's own."""

from __future__ import annotations

import contextlib
import csv
import glob
import json
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec

_SITES = ("site-packages", "dist-packages")
_STANDARD = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib")})


def place_of(spec: ModuleSpec) -> str | None:
    """The file of a module, or the first folder of a namespace package. None for one that is built in or made up."""
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def may_be_installed(spec: ModuleSpec) -> bool:
    """A quick look, for a worker."""
    return (place := place_of(spec)) is None or place.startswith(_STANDARD) or any(site in place for site in _SITES)


class Installation:
    """The standard library and the site folders, less what was installed from a folder of the user's."""

    def __init__(self, own: set[str]) -> None:
        """`own` has top-level names that are the user's, wherever they lie."""
        sites = [entry for entry in sys.path if os.path.basename(entry) in _SITES]
        self._sites = tuple(os.path.join(os.path.realpath(site), "") for site in sites)
        self._standard = tuple(os.path.join(os.path.realpath(folder), "") for folder in _STANDARD)
        self._own = set(own)
        for site in sites:
            for source in glob.glob(os.path.join(glob.escape(site), "*.dist-info", "direct_url.json")):
                self._own |= _from_a_folder(source)

    def holds(self, spec: ModuleSpec) -> bool:
        if (root := spec.name.partition(".")[0]) in self._own:
            return False
        if (place := place_of(spec)) is None:
            return True
        # The folder is resolved and the file is not: some installers link each file to their cache.
        folder = os.path.join(os.path.realpath(os.path.dirname(place)), "")
        return folder.startswith(self._sites) or (root in sys.stdlib_module_names and folder.startswith(self._standard))


def _from_a_folder(source: str) -> set[str]:
    """The top-level names of a distribution, if it was installed from a folder, be it editable or not."""
    with contextlib.suppress(OSError, ValueError), open(source) as file:
        if "dir_info" in json.load(file):
            with open(os.path.join(os.path.dirname(source), "RECORD"), newline="") as record:
                return {row[0].partition("/")[0].partition(".")[0] for row in csv.reader(record) if row}
    return set()
