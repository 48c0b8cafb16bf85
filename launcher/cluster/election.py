"""Who leads: one key in the store, which a node claims, keeps and gives up in the background."""

from __future__ import annotations

import json
from concurrent.futures import Future
from dataclasses import dataclass

from safelaunch import codec

from ..clock import Clock
from ..protocol.membership import Claim
from .keyvalue import KeyValue, StoreError, StoreRefusedError
from .rules import may_replace

_RENEWALS = 8  # in one lease
_WATCH_SECONDS = 2.0
_RETRY_SECONDS = 0.25
_VERDICT_SECONDS = 3600.0  # for a node that was cut off when the job ended


@dataclass(frozen=True)
class Bid:
    claim: Claim | None  # None: only to see who holds the key
    launch: str | None = None
    dead: frozenset[str] = frozenset()


class Election:
    def __init__(self, clock: Clock, store: KeyValue, key: str, me: str, lease_seconds: float) -> None:
        self.holder: Claim | None = None
        self.known = False  # whether `holder` was read after the last call of `want`
        self.error: StoreError | None = None  # of the last round
        self.reached = False
        self.rounds = 0
        self._clock, self._store, self._key, self._me, self._seconds = clock, store, key, me, lease_seconds
        self._bid: Bid | None = None
        self._busy = False
        self._turn = 0  # which pause is the current one
        self._may_hold = False

    @property
    def mine(self) -> bool:
        return self.known and self.holder is not None and self.holder.node.id == self._me

    @property
    def within_reach(self) -> bool:
        """Whether the next round will try to take the key."""
        bid = self._bid
        return bid is not None and bid.claim is not None and may_replace(self.holder, bid.claim, bid.launch, bid.dead)

    @property
    def idle(self) -> bool:
        return not self._busy

    def want(self, bid: Bid | None) -> None:
        """Replace our bid. None gives up the key, and stops asking the store."""
        self._bid, self.known = bid, False
        self._begin()

    def _begin(self) -> None:
        """One round at a time, so that a late renewal cannot undo what came after it."""
        self._turn += 1
        bid = self._bid
        if not self._busy and (bid is not None or self._may_hold):
            self._busy = True
            self._may_hold |= bid is not None and bid.claim is not None
            self._clock.then(lambda: self._round(bid), lambda future: self._end(bid, future))

    def _round(self, bid: Bid | None) -> str | None:
        store, key = self._store, self._key
        text = store.get(key)
        holder = self._decode(text)
        if bid is None or bid.claim is None:
            ours = holder is not None and holder.node.id == self._me and holder.verdict is None
            return store.compare_and_set(key, text, None, 0) if ours else text
        wanted = codec.dumps(bid.claim)
        if (text == wanted and store.renew(key)) or not may_replace(holder, bid.claim, bid.launch, bid.dead):
            return text
        return store.compare_and_set(key, text, wanted, _VERDICT_SECONDS if bid.claim.verdict else self._seconds)

    def _decode(self, text: str | None) -> Claim | None:
        try:
            return None if text is None else codec.decode(Claim, json.loads(text))
        except ValueError as error:
            raise StoreRefusedError(f"its key {self._key} was not written by this version of safelaunch") from error

    def _end(self, bid: Bid | None, future: Future[str | None]) -> None:
        self._busy, text = False, None
        try:
            self.holder, self.error, self.reached = self._decode(text := future.result()), None, True
        except StoreError as error:
            self.error = error
        except Exception as error:  # whatever a store or a proxy answers, training must go on
            self.error = StoreError(f"{type(error).__name__}: {error}")
        if bid is not self._bid:
            self._begin()
            return
        self.rounds += 1
        self.known |= self.error is None
        turn = self._turn

        def go_on(_: object = None) -> None:
            if turn == self._turn:
                self._begin()

        if bid is None:  # if the store did not answer, the claim lapses
            self._may_hold = False
        elif self.error is not None:
            self._clock.later(_RETRY_SECONDS, go_on)
        elif self.mine:
            self._clock.later(self._seconds / _RENEWALS, go_on)
        elif self.within_reach:
            self._begin()  # it changed hands between our reading and our writing
        else:
            self._clock.then(
                lambda: self._store.wait(self._key, text, _WATCH_SECONDS),
                lambda waited: self._clock.later(_RETRY_SECONDS if waited.exception() else 0, go_on),
            )
