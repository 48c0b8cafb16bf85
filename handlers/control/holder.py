"""What the control thread asks of a guard."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from safelaunch import messages as m


class Holder(Protocol):
    """Protected state, as the control thread sees it."""

    call: int
    since: int

    def why_dirty(self) -> str | None: ...

    def settle(self) -> None: ...

    def allow_settling(self) -> None: ...

    def testify(self) -> None: ...

    def note_error(self, error: BaseException) -> None: ...

    def is_outside_training(self, error: BaseException) -> bool: ...

    def write(self, order: m.Write) -> m.Written | m.WriteFailed: ...

    def farewell(self, checkpoint: Path | None) -> None: ...

    def detach(self) -> None: ...
