"""A node's life in a job of several: find the leader, follow it, and take its place when it is lost."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Sequence
from typing import Protocol

from safelaunch import errors
from safelaunch.errors import FatalError, NodeError, UsageError
from safelaunch.messages import Message

from ..protocol import membership as p
from ..topic import Topic
from .context import ClusterContext
from .election import Bid
from .keyvalue import StoreRefusedError
from .leadership import GATHER_SECONDS, Leadership
from .network import Link
from .service import StrayLeaderError
from .settings import Endpoint

_NEWS_SECONDS = 5.0  # of waiting, after which the user is told for what
_PARTING_SECONDS = 1.0
_DROPPED = "the others have taken this node for lost; it ends its workers, and joins again"
_SHARED_STATUSES = (errors.FINISHED, errors.TRAINING_FAILED, errors.BAD_USAGE)


class Connector(Protocol):
    @property
    def incoming(self) -> Topic[[Link]]: ...

    def connect(self, address: str, port: int) -> Link: ...


class _OverError(Exception):
    def __init__(self, verdict: p.Verdict) -> None:
        self.verdict = verdict


class Membership:
    def __init__(
        self,
        context: ClusterContext,
        network: Connector,
        lead: Callable[[Leadership], int | None],
    ) -> None:
        """`lead` returns this node's exit status, or None if it is deposed."""
        self._context, self._network, self._lead = context, network, lead
        self._clock, self._election, self._service = context.clock, context.election, context.service
        self._leadership: Leadership | None = None
        self._following: p.Node | None = None
        self._callers: list[tuple[Link, p.Join]] = []
        self._seeking_heir = False  # between losing a leader and finding its heir
        network.incoming.subscribe(self._on_link)

    def run(self) -> p.Verdict:
        """Raises FatalError if this node cannot go on."""
        try:
            while True:
                link = self._seek()
                while link is not None and self._follow(link):
                    link = self._find_heir(link)
                self._service.end_attempt()
        except _OverError as over:
            return self._stop().verdict if self._clock.signals and over.verdict.status else over.verdict
        finally:
            self._election.want(None)

    def _end(self, status: int) -> _OverError:
        return _OverError(p.Verdict("", status))

    def _stop(self) -> _OverError:
        return self._end(errors.SIGNAL_BASE + self._clock.signals[0])

    def _end_if_decided(self) -> None:
        """Exit if the ledger has the job's status: a leader may be lost between deciding and saying so."""
        if (ledger := self._service.ledger) is not None and ledger.status is not None:
            raise self._end(ledger.status)

    # Callers.

    def _on_link(self, link: Link) -> None:
        def greet() -> None:
            if not link.inbox:
                return
            greeting.cancel()
            join = link.inbox.popleft()
            secret = self._context.me.secret.encode()
            if isinstance(join, p.Join) and hmac.compare_digest(str(join.secret).encode(errors="replace"), secret):
                link.trust()
                self._callers.append((link, join))
                self._admit_callers()
            else:  # it asks for an agent that had this port before us
                link.news.subscribe(link.inbox.clear)
                link.send(p.Elsewhere(gone=True))
                link.close()

        greeting = link.news.subscribe(greet)
        self._clock.later(GATHER_SECONDS, lambda: self._turn_away(link))

    def _admit_callers(self) -> None:
        while self._leadership is not None and self._callers:
            link, join = self._callers.pop(0)
            if link.lost is None:
                self._leadership.admit(link, join)

    def _turn_away(self, link: Link) -> None:
        """Dismiss a caller that was not admitted. It was held, as it may have noticed the leader's loss before us."""
        waiting = [caller for caller in self._callers if caller[0] is link]
        if waiting and self._seeking_heir:
            self._clock.later(GATHER_SECONDS, lambda: self._turn_away(link))
        elif waiting or not link.trusted:
            self._callers = [caller for caller in self._callers if caller[0] is not link]
            link.send(p.Elsewhere())
            link.close()

    def _call(self, node: p.Node) -> Link:
        """Returns a link whose inbox begins with the answer, or that is lost."""
        context, link = self._context, self._network.connect(node.address, node.port)
        running = self._service.running
        link.send(
            p.Join(
                context.me, node.secret, dict(context.flags), self._service.ledger, running.attempt if running else None
            )
        )

        def interrupted() -> bool:
            return self._clock.hurried or bool(self._clock.signals and not self._service.busy)

        self._clock.until(lambda: link.inbox or link.lost or interrupted(), context.settings.join_seconds)
        answer = link.inbox[0] if link.inbox else None
        if node.id in context.lost and (link.refused or answer == p.Elsewhere(gone=True)):
            context.lost.note_death(node.id)
        if isinstance(answer, p.Ledger):
            self._following = node
        else:
            link.close()
        if isinstance(answer, p.Refusal):
            raise answer.error()
        if isinstance(answer, p.Verdict):
            raise _OverError(answer)
        if interrupted():
            raise self._stop()
        return link

    # Finding a leader.

    def _seek(self) -> Link | None:
        """Returns the link to the leader, or None if this node has been the leader itself and no longer is."""
        context, election, clock = self._context, self._election, self._clock
        self._end_if_decided()
        began, said = clock.now(), False
        election.want(bid := context.bid(established=False))
        rounds, problem = election.rounds, f"{context.store_name} does not answer"

        def has_news() -> bool:
            return bool(clock.signals) or election.rounds > rounds

        while True:
            clock.until(has_news, 1.0)
            if clock.signals:
                raise self._stop()
            if (verdict := context.verdict()) is not None:
                raise _OverError(verdict)
            if election.mine:
                self._take_lead(None)
                return None
            fresh, rounds = election.rounds > rounds, election.rounds
            if election.error is not None:
                problem = f"cannot use {context.store_name}: {election.error}"
            elif fresh and (election.holder is None or election.holder.verdict is not None):
                problem = "no node has come with --node-rank 0"
            elif fresh and election.holder is not None:
                leader = election.holder.node
                if _admitted(link := self._call(leader)):
                    election.want(None)
                    return link
                where = Endpoint(leader.address, leader.port)
                problem = f"cannot join the leader {leader.host} at {where}: {link.lost or 'it does not lead'}"
                if context.lost.dead != bid.dead:
                    election.want(bid := context.bid(established=False))
            self._check_patience(clock.now() - began, problem)
            if not said and clock.now() - began >= _NEWS_SECONDS:
                said = True
                self._service.note("waiting", f"still trying: {problem}")

    def _check_patience(self, waited: float, problem: str) -> None:
        settings = self._context.settings
        if not self._election.reached and isinstance(self._election.error, StoreRefusedError):
            raise UsageError(problem)
        if not self._election.reached and waited >= settings.contact_seconds:
            raise UnreachableError(f"{problem}; gave up after {settings.contact_seconds:g} s")
        if self._election.reached and waited >= settings.join_seconds:
            raise NodeError(f"{problem}; gave up after {settings.join_seconds:g} s")

    def _find_heir(self, broken: Link) -> Link | None:
        """Returns the link to the lost leader's heir, or None if there is none, or it was this node.

        No store is needed for this: the survivors must save though the store has gone with the leader.
        """
        context, leader = self._context, self._following
        assert leader is not None
        self._end_if_decided()
        context.lost.lose(leader.id, self._clock.now() - broken.silent * context.settings.node_seconds)
        self._seeking_heir = True
        try:
            # It may only have dropped us. A process that is dying can still accept one connection.
            for _ in range(0 if broken.silent or leader.id in context.lost.dead else 2):
                if _admitted(link := self._call(leader)):
                    self._service.note("dropped", _DROPPED)
                    return link
                if link.inbox and leader.id not in context.lost.dead:
                    return None
                if link.silent or leader.id in context.lost.dead:
                    break
            if self._service.ledger is None or not self._service.ledger.running:
                return None
            self._service.note("leader_lost", f"lost the leader, {leader.host}: {broken.lost or 'it has left'}")
            for heir in self._service.ledger.heirs:
                if heir.id == context.me.id:
                    break
                if heir.id not in context.lost:
                    if _admitted(link := self._call(heir)):
                        return link
                    if p.Elsewhere() in link.inbox:
                        self._service.note("dropped", _DROPPED)  # it still has the leader
                        return None
                    context.lost.lose(heir.id)
        finally:
            self._seeking_heir = False
        if (running := self._service.running) is not None:
            self._take_lead(running.roster)
        return None

    # The two roles.

    def _follow(self, link: Link) -> bool:
        """Obey the leader. Returns True once it is lost, and False if it has dismissed us."""
        clock, service = self._clock, self._service
        assert self._following is not None
        self._context.lost.find(self._following.id)
        reporting = service.to_leader.subscribe(link.send)
        warm = told = False

        def must_go() -> bool:
            return bool(clock.signals) and (clock.hurried or not service.busy)

        def has_news() -> bool:
            return bool(link.inbox or link.lost or must_go() or (clock.signals and not told))

        try:
            while True:
                clock.until(has_news)
                if clock.signals and not told:
                    told = True
                    link.send(p.Leaving(clock.signals[0]))
                if must_go():
                    raise self._stop()
                if not link.inbox:
                    if link.lost is not None:
                        return True
                elif not self._obey(link, link.inbox.popleft()):
                    return (
                        self._following.id in self._context.lost.dead
                    )  # then it may have left steps for its heir to save
                elif not warm:
                    warm = True
                    service.warm_up()
                    link.send(p.Warm())
        finally:
            reporting.cancel()
            link.close()
            clock.until(lambda: link.lost or not clock.signals or clock.hurried, _PARTING_SECONDS)

    def _obey(self, link: Link, message: Message) -> bool:
        context = self._context
        if isinstance(message, p.Ledger):
            before = self._service.ledger
            if message.begun or before is None or not before.begun:  # else the leader is about to take ours
                try:
                    self._service.adopt(message)
                except (UsageError, StrayLeaderError) as error:
                    link.send(p.Objection(str(error), isinstance(error, NodeError)))
                    link.close()
                    self._clock.until(lambda: link.lost, _PARTING_SECONDS)
                    raise
                self._note_ledger(before, message)
        elif isinstance(message, p.Refusal):
            raise message.error()
        elif isinstance(message, p.Verdict):
            if self._service.ledger is not None and message.launch == self._service.ledger.launch:
                raise _OverError(message)
            return False
        elif isinstance(message, p.Elsewhere):
            if message.gone and self._following is not None:
                context.lost.note_death(self._following.id)
            return False
        else:
            self._service.obey(message, link.send)
        return True

    def _note_ledger(self, before: p.Ledger | None, ledger: p.Ledger) -> None:
        context = self._context
        if before is None or ledger.attempt > before.attempt:
            context.lost.begin_attempt()
        if not context.has_leases and (before is None or ledger.heirs != before.heirs):
            self._election.want(Bid(None) if context.me in ledger.heirs else None)

    def _take_lead(self, inherited: Sequence[p.Node] | None) -> None:
        context = self._context
        if self._service.ledger is None:
            self._service.found(context.me.id)
        leadership = self._leadership = Leadership(context, inherited)
        verdict, leaving = None, True
        try:
            self._admit_callers()
            leadership.await_survivors()
            status = self._lead(leadership)
            if status is not None:
                shared = status if status in _SHARED_STATUSES else leadership.ledger.status
                verdict = None if shared is None else p.Verdict(leadership.ledger.launch, shared)
                raise self._end(status)
            leaving = False
        except FatalError as error:
            if not isinstance(error, NodeError):
                verdict = p.Verdict(leadership.ledger.launch, error.status, f"error: {error}")
            raise
        finally:
            self._leadership = None
            leadership.close(verdict, leaving)


class UnreachableError(UsageError):
    """The store has never answered."""


def _admitted(link: Link) -> bool:
    return bool(link.inbox) and isinstance(link.inbox[0], p.Ledger)
