"""Compiles the thousand patterns on which a first `from_pretrained` spends its time.

They stay in the cache of `re`. The table that they are for is dropped, since a script may change what goes into it.
"""

from __future__ import annotations

import contextlib
import re
import sys

_ROOM = 4608


def compile_patterns() -> None:
    with contextlib.suppress(Exception):  # it may not be loaded, transformers 4 has none, and a move costs only time
        build = sys.modules["transformers.conversion_mapping"]._build_checkpoint_conversion_mapping
        re._MAXCACHE = max(re._MAXCACHE, _ROOM)  # type: ignore[attr-defined]
        build()
