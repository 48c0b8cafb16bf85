"""A worker's warnings, which the agent shows once for the whole job."""

from __future__ import annotations

import os

from safelaunch import messages as m
from safelaunch.errors import BAD_USAGE
from safelaunch.text import say

from . import link

_remarks: set[str] = set()


def remark(text: str) -> None:
    """Warn once for the whole job."""
    if text not in _remarks:
        _remarks.add(text)
        if (agent := link.current()) is not None:
            agent.send(m.Remark(text))
        else:
            say(f"warning: {text}")


def not_exact(reason: str, topic: str | None = None, proven: bool = True) -> None:
    """Say that this resume is not exact. If that is `proven`, --strict-resume ends the job before any update."""
    if (agent := link.current()) is None:
        remark(f"the resume is not exact: {reason}")
        return
    agent.send(m.NotExact(reason, topic or reason))
    if proven and agent.welcome.strict:
        agent.end.fail(m.Refused(f"the resume is not exact, and --strict-resume is on: {reason}"))
        agent.end.park()  # an exception could be caught by the script
        os._exit(BAD_USAGE)
