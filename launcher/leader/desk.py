"""The leader's side of `safelaunch save`. A request outlives attempts and leaders, since it lies in the storage."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from safelaunch.checkpoint import Folder

from ..saving.demands import Demand, Demands
from ..storage.requests import Requests, SaveAnswer, SaveReceipt, SaveRequest
from .context import LeaderContext
from .ranks import Ranks

_QUIET_LOOKS = 10  # a request that has not changed in so many is of a command that has died, and is not served
_STALE_LOOKS = 120  # and then it is removed
_STALLED_SECONDS = 30.0  # after which another look is begun beside one that has not ended
_MOST_LOOKS = 4  # at once
_UNPROTECTED = "the job has protected nothing so far; its script must call protect(), or use a framework that we know"


@dataclass
class _Visitor:
    request: SaveRequest | None  # as last read
    alive: bool = False
    quiet_looks: int = 0
    demand: Demand | None = None  # in the present attempt
    answer: SaveAnswer | None = None


class RequestDesk:
    def __init__(self, context: LeaderContext) -> None:
        self._context, self._clock, self._seconds = context, context.clock, context.settings.request_seconds
        self._attempt: tuple[Demands, Ranks] | None = None
        self._visitors: dict[str, _Visitor] = {}
        self._looks = self._looking = 0
        self._looked_at = -math.inf
        self._closed = False
        if self._seconds is not None:
            self._clock.later(self._seconds, self._look)

    def serve(self, demands: Demands, ranks: Ranks) -> None:
        """A new attempt begins. What the last one left open is asked of this one."""
        self._attempt = demands, ranks
        for visitor in self._visitors.values():
            visitor.demand = None

    def close(self) -> None:
        self._closed, self._attempt = True, None

    def _requests(self) -> Requests:
        return Requests(self._context.run.path, self._context.checkpoints.storage)

    def _look(self) -> None:
        if self._closed or self._seconds is None:
            return
        self._clock.later(self._seconds, self._look)
        if self._looking and (self._looking >= _MOST_LOOKS or self._clock.now() < self._looked_at + _STALLED_SECONDS):
            return
        self._looks, self._looking, self._looked_at = self._looks + 1, self._looking + 1, self._clock.now()
        beat = f"{self._context.group.me.node.id}-{self._looks}"
        # An answer is put again until its request has gone, in case it could not be written.
        replies = {
            name: visitor.answer or SaveReceipt(beat, (visitor.demand and visitor.demand.problem) or "")
            for name, visitor in self._visitors.items()
            if visitor.quiet_looks < _QUIET_LOOKS
        }
        stale = [name for name, visitor in self._visitors.items() if visitor.quiet_looks >= _STALE_LOOKS]
        work = functools.partial(_exchange, self._requests(), self._looks == 1, replies, stale)
        self._clock.then(work, self._take)

    def _take(self, look: Future[dict[str, SaveRequest | None]]) -> None:
        self._looking -= 1
        if self._closed or isinstance(look.exception(), OSError):
            return
        found = look.result()
        for name in self._visitors.keys() - found.keys():
            self._dismiss(self._visitors.pop(name))
        for name, request in found.items():
            visitor = self._visitors.setdefault(name, _Visitor(request))
            if request is not None and request != visitor.request:
                visitor.alive, visitor.request, visitor.quiet_looks = visitor.request is not None, request, 0
            else:
                visitor.quiet_looks += 1
            if visitor.quiet_looks >= _QUIET_LOOKS:
                self._dismiss(visitor)
            elif visitor.alive and not visitor.quiet_looks and visitor.demand is None and visitor.answer is None:
                self._admit(name, visitor)

    def _admit(self, name: str, visitor: _Visitor) -> None:
        if self._attempt is None or visitor.request is None:
            return
        (demands, ranks), answer = self._attempt, functools.partial(self._answer, name, visitor)
        if self._context.ledger.protected or ranks.protected:
            visitor.demand = Demand("safelaunch save", "requested", visitor.request.keep, on_end=answer)
            demands.add(visitor.demand)
        else:
            answer(_UNPROTECTED)

    def _dismiss(self, visitor: _Visitor) -> None:
        if self._attempt is not None and visitor.demand is not None:
            self._attempt[0].withdraw(visitor.demand)
        visitor.demand = None

    def _answer(self, name: str, visitor: _Visitor, outcome: Folder | str) -> None:
        context = self._context
        if isinstance(outcome, Folder):
            visitor.answer = SaveAnswer(outcome.name)
            context.console.announce(f"saved step {outcome.step} for `safelaunch save`")
        else:
            visitor.answer = SaveAnswer(None, outcome)
        context.run.later(functools.partial(self._requests().put, name, visitor.answer))  # the agent may be ending


def _exchange(
    requests: Requests, first: bool, replies: Mapping[str, SaveReceipt | SaveAnswer], stale: Collection[str]
) -> dict[str, SaveRequest | None]:
    if first:
        requests.prepare()
    listing = requests.listing()
    asked = {name for name, kinds in listing.items() if SaveRequest in kinds and name not in stale}
    requests.remove(listing.keys() - asked)
    for name in asked & replies.keys():
        with contextlib.suppress(OSError):  # a full disk must not hide the requests
            requests.put(name, replies[name])
    return {name: requests.get(name, SaveRequest) for name in sorted(asked)}
