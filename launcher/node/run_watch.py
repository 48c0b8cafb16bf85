"""Notices that the run directory, its lock or the newest checkpoint has been deleted under a live job."""

from __future__ import annotations

import signal
from collections import Counter
from concurrent.futures import Future

from safelaunch.asking import SaveNeeded
from safelaunch.checkpoint import MANIFEST
from safelaunch.locations import BucketPath

from ..loop import Loop
from ..storage.lock import DisplacedError
from ..storage.rundir import RunDirectory
from .local_node import LocalNode
from .run_access import NodeRun

_LOOK_SECONDS = 0.5  # well under the time that a second job needs to start
_LOOKS_PER_TRY = 20
_LOOKS_PER_REQUEST = 20  # for the newest checkpoint in a bucket, where each request has a price


class RunWatch:
    """The job keeps the directory if it can. If another has been quicker, it saves beside it and stops."""

    def __init__(self, loop: Loop, access: NodeRun, node: LocalNode, me: str, alone: bool) -> None:
        self._loop, self._access, self._node, self._me, self._alone = loop, access, node, me, alone
        self._misses: Counter[str] = Counter()  # by checkpoint
        self._looks = 0
        loop.later(_LOOK_SECONDS, self._look)

    def _latest(self) -> str | None:
        """The checkpoint that a restart would load, if this node leads a running attempt."""
        ledger, start = self._node.ledger, self._node.running
        return ledger.latest if ledger is not None and start is not None and start.roster[0].id == self._me else None

    def _look(self) -> None:
        if (ledger := self._node.ledger) is None:
            self._loop.later(_LOOK_SECONDS, self._look)
            return
        run, latest = self._access.run, self._latest()
        self._looks, stride = self._looks + 1, _LOOKS_PER_REQUEST if isinstance(run.path, BucketPath) else 1
        if self._looks % stride:
            latest = None

        def is_there() -> bool:
            run.lock.confirm()
            return latest is None or run.storage.exists(run.checkpoints.directory / latest / MANIFEST)

        def judge(answer: Future[bool]) -> None:
            if isinstance(error := answer.exception(), DisplacedError):
                self._give_way(run, ledger.launch, error.holder)
                return
            if error is None and not answer.result() and latest is not None and latest == self._latest():
                self._replace(run, latest, stride)
            self._loop.later(_LOOK_SECONDS, self._look)

        self._loop.then(is_there, judge)

    def _replace(self, run: RunDirectory, name: str, looks: int) -> None:
        if not self._misses[name]:
            run.checkpoints.note_gone(name)
            self._node.note("deleted", f"warning: the newest checkpoint, {name}, has been deleted; saving another")
        if self._misses[name] % _LOOKS_PER_TRY == 0:
            self._node.to_leader.emit(SaveNeeded("the checkpoint in place of a deleted one"))
        self._misses[name] += looks

    def _give_way(self, run: RunDirectory, launch: str, holder: str) -> None:
        aside = run.path.with_name(f"{run.path.name}.displaced-{launch}")
        if isinstance(run.path, BucketPath) and not run.path.key:  # what is beside it is another bucket
            aside = run.path / f"displaced-{launch}"

        def stop(opened: Future[RunDirectory]) -> None:
            if (error := opened.exception()) is None:
                self._access.use(opened.result())
            then = f"saves to {aside}" if error is None else f"cannot save beside it ({error})"
            self._node.note(
                "displaced",
                f"error: another job ({holder}) has taken {run.path}, whose lock was deleted or does not reach it; "
                f"this job writes there no more, {then}, and stops as on SIGTERM",
            )
            # The leader saves as soon as any node stops, so it must have moved by then.
            self._loop.later(0 if self._alone else 4 * _LOOK_SECONDS, self._stop)

        self._loop.then(lambda: self._access.open(str(aside)), stop)

    def _stop(self) -> None:
        self._loop.request_stop(signal.SIGTERM)
        self._loop.stop_requested.emit()
