"""The container's termination message, which `kubectl describe pod` shows."""

from __future__ import annotations

import contextlib
import os

from safelaunch.text import printable

VARIABLE = "SAFELAUNCH_TERMINATION_LOG"
_KUBERNETES_PATH = "/dev/termination-log"
_MOST_BYTES = 4096  # the kubelet reads no more
_GAP = b"\n  [...]\n"


def fit(text: str, room: int) -> bytes:
    """Cut the text to size. A traceback ends with its error, so most of the room goes to the end."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= room:
        return data
    head = room // 4
    shortened = data[:head] + _GAP + data[len(data) - (room - head - len(_GAP)) :]
    return shortened.decode(errors="ignore").encode()


def write(text: str) -> None:
    """Add to the termination message, after whatever the script has written there."""
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and os.path.exists(_KUBERNETES_PATH)
    if path := os.environ.get(VARIABLE, _KUBERNETES_PATH if in_pod else ""):
        with contextlib.suppress(OSError), open(path, "ab") as file:
            file.write(fit(printable(text.rstrip()) + "\n", max(_MOST_BYTES // 2, _MOST_BYTES - file.tell())))
