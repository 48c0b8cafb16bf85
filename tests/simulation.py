"""Runs the real membership, leadership, seat, history and pruning code on a simulated clock, network and store.

Each agent is a thread, but only one runs at a time, and the seed decides which. Workers are a step counter.
"""

import contextlib
import heapq
import itertools
import random
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from safelaunch import checkpoint as ckpt
from safelaunch.errors import FatalError
from safelaunch.launcher.cluster import protocol as p
from safelaunch.launcher.cluster import rules
from safelaunch.launcher.cluster.keyvalue import StoreError
from safelaunch.launcher.cluster.leadership import Place
from safelaunch.launcher.cluster.membership import Membership
from safelaunch.launcher.cluster.network import Link
from safelaunch.launcher.cluster.seat import Seat
from safelaunch.launcher.history import Beginning
from safelaunch.launcher.store import Checkpoint, Store

STEPS, STEPS_PER_COMMIT = 60, 5


class Crash(BaseException):
    pass


@dataclass(frozen=True)
class Begin:
    attempt: int
    roster: tuple
    checkpoint: str | None


class World:
    def __init__(self, seed, directory, settings):
        self.random, self.directory, self.settings = random.Random(seed), directory, settings
        self.now, self.agents, self.wires = 0.0, [], []
        self.entry, self.store_down_until = None, 0.0  # the value, its holder, its lease's length and end
        self.choices, self.commits, self.problems = {}, {}, []
        self._events, self._order, self._back = [], itertools.count(), threading.Semaphore(0)

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def delay(self):
        return self.random.expovariate(100) if self.random.random() < 0.97 else self.random.uniform(0.1, 3)

    def run(self, limit):
        while self._events and self.now < limit and (self.now < 100 or any(a.alive for a in self.agents)):
            self.now, _, action = heapq.heappop(self._events)
            action()

    def resume(self, agent):
        if agent.alive and self.now >= agent.paused_until:
            agent.turn.release()
            self._back.acquire()

    def hand_back(self):
        self._back.release()

    def reachable(self, a, b):
        return self.now >= max(a.cut_until, b.cut_until)


class Wire:
    """TCP: messages are late or, once the link has broken, lost; they are never out of order."""

    def __init__(self, world, agents):
        self.world, self.agents, self.broken, self._last = world, agents, False, [0.0, 0.0]
        self.links = [Link(self._sender(side), self._closer(side)) for side in (0, 1)]
        world.wires.append(self)

    def _carry(self, side, action):
        world, receiver = self.world, self.agents[1 - side]
        due = self._last[side] = max(self._last[side], world.now + world.delay(), *(a.cut_until for a in self.agents))
        world.after(due - world.now + 1e-9, lambda: self.broken or receiver.post(action))
        self._last[side] += 1e-6

    def _sender(self, side):
        return lambda message: (
            self.agents[side].alive and self._carry(side, lambda: self.links[1 - side].deliver(message))
        )

    def _closer(self, side):
        return lambda: self.agents[side].alive and self.hang_up(side)

    def hang_up(self, side):
        def closed():
            self.links[1 - side].lose("its connection closed")
            self._carry(1 - side, lambda: self.links[side].lose("its connection closed"))

        self._carry(side, closed)

    def fall_silent(self):
        self.broken = True
        for agent, link in zip(self.agents, self.links, strict=True):
            seconds = self.world.settings.node_seconds * self.world.random.uniform(7 / 8, 1)
            self.world.after(seconds, lambda a=agent, link=link: a.post(lambda: link.lose("silence", True)))


class Agent:
    """The loop, the network, the store's client and the duties of one node."""

    def __init__(self, world):
        self.world, self.number = world, len(world.agents)
        self.node = p.Node(f"n{self.number}", f"host{self.number}", port=self.number, secret=f"s{self.number}")
        self.alive, self.cut_until, self.paused_until, self.vanished = True, 0.0, 0.0, False
        self.signals, self.hurried, self.status, self.begin, self.launch = [], False, None, None, None
        self.store = Store(world.directory / "checkpoints", lambda text: None)
        self.turn, self._posted, self._waiting = threading.Semaphore(0), deque(), 0.0
        world.agents.append(self)
        threading.Thread(target=self._live, daemon=True).start()
        world.after(0, lambda: world.resume(self))

    def _live(self):
        self.turn.acquire()
        try:
            seat = Seat(self, self, "leader", self.node.id, self.world.settings.node_seconds)
            self.place = Place(self, self.world.settings, self.node, {}, seat, "it", self, lambda: self.store.history)
            self.status = (
                Membership(self.place, self, self._lead, lambda: self.begin and self.begin.roster).run().status
            )
        except FatalError as error:
            self.status = error.status
        except Crash:
            pass
        except Exception as error:
            self.world.problems.append(error)
        if self.alive:
            self._end(silently=False)
        self.world.hand_back()

    def _end(self, silently):
        self.alive, self.vanished = False, silently
        for wire in self.world.wires:
            if self in wire.agents:
                wire.fall_silent() if silently else wire.hang_up(wire.agents.index(self))

    # Faults.

    def crash(self, silently):
        if self.alive:
            self._end(silently)
            self.turn.release()
            self.world._back.acquire()

    def interrupt(self, seconds, paused):
        world = self.world
        setattr(self, "paused_until" if paused else "cut_until", world.now + seconds)
        world.after(seconds + 1e-6, lambda: world.resume(self))
        for wire in world.wires if seconds > world.settings.node_seconds else ():
            if self in wire.agents:
                wire.fall_silent()

    # The loop.

    def now(self):
        return self.world.now

    def post(self, callback):
        self._posted.append(callback)
        self.world.after(0, lambda: self.world.resume(self))

    def later(self, seconds, callback):
        self.world.after(seconds, lambda: self.post(callback))

    def until(self, done, seconds=float("inf")):
        deadline = self.world.now + seconds
        self.world.after(max(0, seconds), lambda: self.world.resume(self))
        while self.alive and not done():
            if self._posted:
                self._posted.popleft()()
            elif self.world.now >= deadline:
                return False
            else:
                self.world.hand_back()
                self.turn.acquire()
        if not self.alive:
            raise Crash
        return True

    def start(self, work):
        future, world = Future(), self.world

        def perform():
            self._waiting = 0.0
            try:
                result = work() if self.alive else None
                finish = lambda: future.set_result(result)  # noqa: E731
            except StoreError as error:
                finish = lambda error=error: future.set_exception(error)  # noqa: E731
            self.later(world.delay() + self._waiting, finish)

        world.after(world.delay(), perform)
        return future

    def call(self, work, seconds):
        future = self.start(work)
        self.until(future.done)
        return future.result()

    # The network.

    def connect(self, address, port):
        world, other = self.world, self.world.agents[port]
        if not world.reachable(self, other) or not other.alive:
            link, refused = Link(), world.reachable(self, other) and not other.vanished
            self.later(0.001 if refused else 2, lambda: link.lose("no answer", not refused, refused))
            return link
        wire = Wire(world, [self, other])
        wire.links[1].trusted = False
        other.post(lambda: other.on_link(wire.links[1]))
        if other.paused_until > world.now + world.settings.node_seconds:
            wire.fall_silent()
        return wire.links[0]

    # The store.

    def _reach_store(self):
        if self.world.now < max(self.cut_until, self.world.store_down_until) or self.world.random.random() < 0.02:
            self._waiting = 2.0
            raise StoreError("timed out")

    def get(self, key):
        self._reach_store()
        entry = self.world.entry
        return entry[0] if entry and self.world.now < max(entry[3], self.world.store_down_until + entry[2]) else None

    def compare_and_set(self, key, expected, value, seconds):
        if (current := self.get(key)) != expected:
            return current
        self.world.entry = value and [value, self, seconds, self.world.now + seconds]
        self._reach_store()  # the answer may be lost, with the change made
        return value

    def renew(self, key):
        if self.get(key) is None or (entry := self.world.entry)[1] is not self:
            return False
        entry[3] = self.world.now + entry[2]
        return True

    def wait(self, key, known, seconds):
        self._waiting = self.world.random.uniform(0, seconds) if self.get(key) == known else 0.0

    # The duties.

    @property
    def running(self):
        return self.begin and self.begin.attempt

    @property
    def busy(self):
        return self.begin is not None

    def found(self, launch):
        self.launch = launch
        return p.Ledger(launch, 0, "run", self.store.history.newest())

    def adopt(self, ledger):
        self.launch = ledger.launch

    def warm_up(self):
        pass

    def attach(self, send):
        pass

    def note(self, event, text):
        pass

    def obey(self, message):
        if isinstance(message, Begin):
            self.world.choices.setdefault(message.attempt, set()).add((message.checkpoint, message.roster))
        if isinstance(message, Begin | p.Finish):
            self.begin = message if isinstance(message, Begin) else None

    # What the director does, with a step for each second in which no member is missing.

    def _lead(self, group):
        if self.begin is not None:
            self.store.history.ours = self.begin.attempt
            self._end_attempt(group, group.ledger.step)
        while not self.signals and group.open_attempt():
            ledger = group.ledger
            start = self.call(lambda: self.store.newest(ledger.latest if ledger.settled else None, False), 0)  # noqa: B023
            name, step = (start.path.name, start.manifest.step) if start else (None, 0)
            group.record_attempt(Beginning(ledger.launch, name))
            roster = tuple(peer.node for peer in group.roster)
            members, heirs = tuple(node.id for node in roster), rules.heirs(roster)
            group.amend(begun=True, running=True, protected=True, settled=False, members=members, heirs=heirs)
            group.amend(latest=name, step=step)
            group.tell_roster(Begin(ledger.attempt, roster, name))

            def disturbed():
                parting = any(peer.lost or peer.leaving for peer in group.roster)
                return self.signals or parting or group.deposed or group.newcomers()

            while step < STEPS and not self.until(disturbed, 1.0) and self.world.random.random() > 0.02:
                step += 1
                if step % STEPS_PER_COMMIT == 0:
                    self._prune(group, self._commit(group, step))
            self._end_attempt(group, step)
            if step == STEPS:
                return 0
        return 128 + self.signals[0] if self.signals else None

    def _end_attempt(self, group, step):
        latest = self._commit(group, step)
        here = tuple(peer.node.id for peer in group.roster if not peer.lost and not peer.leaving)
        group.amend(running=False, settled=True, members=here)
        group.tell_roster(p.Finish())
        if not any(peer.lost and not peer.leaving for peer in group.roster):
            self._prune(group, latest)

    def _commit(self, group, step):
        world, attempt = self.world, group.ledger.attempt

        def write():
            sequence = len(world.commits) + 1
            folder = self.store.directory / f"step-{step:09d}-a{attempt}n{sequence}x000000"
            folder.mkdir(parents=True)
            manifest = ckpt.Manifest(step, step, attempt, 1, "", True, (), 0, 0, (), "", {})
            (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(manifest))
            world.commits[folder.name] = attempt, max(world.choices)
            return Checkpoint(folder, manifest)

        latest = self.call(write, 0)
        group.amend(latest=latest.path.name, step=step)
        return latest

    def _prune(self, group, latest):
        def work():
            before = {folder.name: folder.attempt for folder in ckpt.list_folders(self.store.directory)}
            with contextlib.suppress(ValueError):
                self.store.prune(latest, 1)
            removed = {name for name in before if not (self.store.directory / name).exists()}
            if removed and max(self.world.choices) > self.store.history.ours:
                self.world.problems.append(f"{self.node.host} pruned {removed} behind a later attempt")
            return self.store.history.superseded()

        if self.call(work, 0):
            group.supersede()
