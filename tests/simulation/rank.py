"""A simulated worker. Its threads are generators, which yield the seconds to wait or a condition to wait for."""

import math
import signal
from pathlib import Path

from safelaunch import messages as m
from safelaunch.asking import CopyNow
from safelaunch.borrowing import NotWhole
from safelaunch.errors import DamagedError, StorageError
from safelaunch.reading import Unreadable

from . import loading
from .model import next_random, to_memory
from .state import TrainingState, data_file, not_finite
from .world import Process

GROUP_TIMEOUT = 25.0
_DUE_SECONDS = 10.0  # as in `handlers/control/copier.py`
_FROM_PEER = m.Fault("exception", "Connection closed by peer", "Traceback\nConnection closed by peer\n", from_peer=True)


class RaisedError(Exception):
    """An exception in the script. Its argument is the `Fault`."""


class Rank(Process):
    def __init__(self, workers, rank):
        super().__init__(workers.machine.world)
        self.rank, self.machine, self.attempt = rank, workers.machine, workers.attempt
        self.state = TrainingState(self.machine.setup.layout, rank, self.attempt.start.world_size, self._send)
        self._pending = {}  # by kind, the planted faults that wait for their place in the script
        self.updating = self.is_stopped = self.cannot_write = False
        self._workers, self._blocked = workers, []
        self._protects = self._failed = self._proceeds = self._peer_is_gone = False
        self._limit, self._census, self._release = math.inf, None, None
        self._order, self._skipped, self._witness_wanted, self._witnessed = None, 0, False, None
        self._began = self._passed = self._collectives = self._stall_seconds = 0
        self._waiting, self._handling, self._last_pulse, self._record = False, None, None, b""

    @property
    def is_clean(self):
        return bool(self.state.commits) and not self.updating

    def boot(self):
        self._run(self._main())

    def plant(self, kind, on_strike, seconds):
        self._pending[kind] = on_strike
        if kind == "stalled writer":
            self._stall_seconds = seconds

    def die(self, code, stack=""):
        if self.alive:
            self.kill()
            self._workers.note_death(self.rank, code, stack)
            if code:
                self.attempt.group.break_off(self)

    def complete_collective(self, step):
        self._passed = step
        self._look()

    def lose_peer(self):
        self._peer_is_gone = True
        self._look()

    def _send(self, message):
        if self.alive:
            self._workers.hear(self.rank, message)

    def _run(self, thread):
        while self.alive and (wait := next(thread, None)) is not None:
            if not callable(wait):
                return self.after(wait, lambda: self._run(thread))
            if not wait():
                return self._blocked.append((wait, thread))

    def _look(self):
        for entry in [entry for entry in self._blocked if entry[0]()]:
            self._blocked.remove(entry)
            self.after(0, lambda thread=entry[1]: self._run(thread))

    def _strikes(self, kind):
        """Whether such a fault was waiting for this place."""
        if struck := kind in self._pending:
            self._pending.pop(kind)()
        return struck

    # The main thread.

    def _main(self):
        yield self.world.random.uniform(0.05, 0.6)
        self._workers.connect(self.rank)
        self._beat()
        try:
            yield from self._train()
        except RaisedError as raised:
            self._failed, self._handling = True, None
            self._send(m.Failed(raised.args[0]))
            yield lambda: self._release
            yield self.world.latency(0.02)
            self._send(m.Idle())
            self.die(1)
        else:
            self._send(m.Ended())
            yield self.world.latency(0.1)
            self.die(0)

    def _train(self):
        state, setup = self.state, self.machine.setup
        yield self.world.random.uniform(0.05, 0.6)
        if self.attempt.loads is not None:
            yield from self._restore(self.attempt.loads)
        state.mark(state.step)
        self._protects = True
        self._send(m.Protected(0, state.step, 1))
        self._answer_census()
        while state.step < setup.steps:
            began = self.world.now
            yield from self._forward_and_backward()
            yield lambda: state.step < self._limit
            while state.step >= self._limit:  # it closed again before this thread woke
                yield lambda: state.step < self._limit
            yield from self._update()
            yield from self._commit(self.world.now - began)
            if not state.is_finite and (self.world.chance(0.3) or state.step == setup.steps):
                raise self._own_error("FloatingPointError")
        if self._release is None:
            self._send(m.Finished(0, state.step))
            self.attempt.note_moment("finish", self.machine)
            yield lambda: self._proceeds
        self.attempt.note_result(self)
        self._protects = False

    def _restore(self, name):
        outcome = []

        def read():
            try:
                outcome.append(loading.restore(self, self.machine.truth.run_dir / "checkpoints" / name))
            except DamagedError as error:
                outcome.append(NotWhole(str(error), name))
            except StorageError as error:
                outcome.append(Unreadable(str(error)))
            self._look()

        self.attempt.note_moment("restore", self.machine)
        self.world.spawn(read)
        yield lambda: outcome
        self.attempt.note_restore(self, loaded := outcome[0])
        if isinstance(loaded, m.Refused):
            self._failed = True
            self._send(loaded)
            yield lambda: self._release
            self._send(m.Idle())
            yield lambda: False
        self.state.restore(loaded.manifest.step, loaded.tensors, loaded.random)

    def _forward_and_backward(self):
        state, seconds = self.state, self.machine.setup.step_seconds
        yield seconds * self.world.random.uniform(0.05, 0.1)
        self._began, state.random = state.step + 1, next_random(state.random)
        self._testify()
        yield seconds * self.world.random.uniform(0.5, 0.7)
        if self.attempt.meets_bad_batch(self):
            self.attempt.note_cause(self, "exception", "Rewind")
            raise RaisedError(m.Fault("exception", "Rewind", "Traceback\nRewind\n", setback=self.machine.setup.rewind))
        if self._strikes("exception"):
            raise self._own_error("ValueError")
        if self._strikes("exception with clean-up"):  # its `finally` block destroys the process group
            raised = self._own_error("KeyError")
            self._handling = raised.args[0]
            self.attempt.group.break_off(self)
            yield self.world.random.uniform(0.1, 5)
            raise raised
        if self._can_hang() and self._strikes("hang"):
            self.attempt.note_cause(self, "hang")
            yield lambda: False
        if self._can_hang() and self._strikes("SIGSTOP"):
            self.attempt.note_cause(self, "hang")
            self.is_stopped = True
            self.pause()
            yield lambda: False
        yield from self._all_reduce(state.step + 1)

    def _can_hang(self):
        """A hang shows only while another rank waits."""
        return self.attempt.start.world_size > 1 and not self.attempt.has_hang

    def _all_reduce(self, step):
        self._waiting, self._collectives, reaction = True, self._collectives + 1, self.machine.setup.victims
        self.attempt.group.arrive(self, step)
        yield lambda: self._passed >= step or (self._peer_is_gone and reaction != "wait")
        self._waiting = False
        if self._passed < step:
            self.attempt.note_victim(self)
            if reaction == "abort" and not self.attempt.has_abort:  # of two aborts, nothing shows which is the cause
                self.die(-signal.SIGABRT)
                yield lambda: False
            raise RaisedError(_FROM_PEER)

    def _update(self):
        state = self.state
        self.updating = True
        state.mark(state.step + 1)
        for piece in state.pieces:
            state.update(piece)
            yield self.machine.setup.step_seconds * self.world.random.uniform(0.02, 0.1)
            if self._strikes("exception in the update"):
                raise self._own_error("RuntimeError")
        if self._strikes("NaN"):
            self.attempt.note_poison()
            state.poison(self.world.random.choice(state.pieces).key, self.world.random.randrange(100))

    def _commit(self, seconds):
        record, step = self.state.commit(seconds), self.state.step
        self.attempt.note_commit(self)
        self._record = record

        def answered():
            return (self._order is not None and self._order.step == step) or self._skipped >= step

        if any(step % every == 0 for every in self.attempt.start.every) and not answered():
            self._send(m.Due(0, step))
            deadline = self.world.now + _DUE_SECONDS
            self.after(_DUE_SECONDS, self._look)
            yield lambda: answered() or self._census is not None or self._release or self.world.now >= deadline
        self._witness_wanted = False
        if (order := self._order) is not None and order.step <= step:
            self._order, stored = None, None
            if order.step == step:
                yield self.world.latency(0.005)
                stored, self._witness_wanted = self._workers.fill_buffer(self.rank, order, record), True
                if order.digest:
                    self.state.digest(order.digest)
            self._send(m.Copied(order.number, stored, len(record), 0.03))
        self.updating = False
        self._answer_census()

    def _own_error(self, name):
        message = f"{name}: in rank {self.rank} of attempt {self.attempt.number}"
        self.attempt.note_cause(self, "exception", message)
        return RaisedError(m.Fault("exception", message, f"Traceback\n{message}\n"))

    def _testify(self):
        step = self.state.step
        if self._witness_wanted and self._began > step and self._witnessed != step:
            self._witnessed = step
            self._send(m.Witnessed(0, step, step, m.Sight(("float32 [1]",), (f"after step {step}",))))

    # The other threads.

    def _beat(self):
        moves, place = self.state.commits + self.state.step, "all_reduce" if self._waiting else None
        stalled, self._last_pulse = self._last_pulse == (moves, self._collectives), (moves, self._collectives)
        pending = (
            m.Collective("all_reduce", "0", self._collectives, "[1]", GROUP_TIMEOUT) if place and stalled else None
        )
        self._send(
            m.Pulse(
                beat=round(self.world.now / m.PULSE_SECONDS),
                steps=self.state.step,
                collectives=self._collectives,
                waiting_in=place,
                moves=moves,
                trained=bool(self.state.commits),
                collective=pending,
                stack="in train\n" if stalled else "",
            )
        )
        self.after(m.PULSE_SECONDS - (self.world.now + 1e-6) % m.PULSE_SECONDS + 1e-6, self._beat)

    def obey(self, message):
        """The control thread."""
        match message:
            case m.Notice():
                self._limit, self._census = -1, message.census
                self._answer_census()
            case m.Allow():
                self._limit = message.serial
            case m.Reopen():
                self._limit, self._census = math.inf, None
            case m.Assign():
                self._order = message
            case m.Skip():
                self._skipped = message.step
            case CopyNow():
                self._copy_now(message.serial)
            case m.Write():
                self._run(self._write(message))
            case m.Proceed():
                self._proceeds = True
            case m.Release():
                self._release, self._proceeds = message, True
                if not message.quiet:
                    self._limit, self._census = math.inf, None
                if not self._failed:
                    self._send(m.Idle())
        self._look()

    def _copy_now(self, serial):
        (order, stored), self._order = (self._order, None), None
        if order is None:
            return
        if self._protects and self.is_clean and self.state.step == serial:
            stored = self._workers.fill_buffer(self.rank, order, self._record)
            if order.digest:
                self.state.digest(order.digest)
        self._send(m.Copied(order.number, stored, len(self._record), 0.03))

    def _answer_census(self):
        if self._census is None:
            return
        dirty = None if self.is_clean else "was in an update" if self.updating else "had committed no step"
        if self._protects:
            self._witness_wanted = True
            self._testify()
        call, dirty = (0, dirty) if self._protects else (-1, "had protected nothing yet")
        step, place = self.state.step, "all_reduce" if self._waiting else None
        self._send(m.Status(self._census, call, step, step, dirty, self.updating, place, self._handling))

    def _write(self, order):
        yield self.world.latency(0.02)
        tensors, problem = {key: to_memory(self.state.tensors[key]) for key in order.keys}, None
        path, is_digest = Path(order.directory, order.file), isinstance(order, m.Digest)
        # Most of these wait for the write, since a rank that fails at its digests is given none.
        if not is_digest or self.world.chance(0.2):
            problem = yield from self._suffer(path, is_digest or order.held)
        if problem is None and not is_digest:
            if (reason := not_finite(tensors)) is not None:
                return self._send(m.WriteFailed(order.file, reason, not_finite=True))
            data, written = data_file(order.file, tensors, self.machine.setup.tables)
            problem = yield from (self._hand if order.held else self.machine.storage.writing)(path, data)
        if problem is None and not (self._protects and self.is_clean and self.state.step == order.serial):
            problem = "its state changed while it was being written"
        if problem is None and is_digest:
            self.state.digest(order.keys)
            written = m.Written(order.file, 0, "", ())
        self._send(written if problem is None else m.WriteFailed(order.file, problem))

    def _hand(self, path, data):
        yield self.world.latency(0.02)
        return self.machine.host.held.write(path, data)

    def _suffer(self, path, leaves_no_file):
        """The planted faults of a writer. Returns why it has failed, or None."""
        if self._strikes("dying writer"):
            if not leaves_no_file:
                yield from self.machine.storage.writing(path, b"half a file")
            self.attempt.note_cause(self, "signal", "SIGKILL")
            self.die(-signal.SIGKILL)
        elif self._strikes("failing writer"):
            self.cannot_write = True
            return "Input/output error"
        elif self._strikes("stalled writer"):
            self.cannot_write = True
            yield self._stall_seconds
        return None


class ProcessGroup:
    """The collective that each step has. It ends on each rank at another time, so ranks can be a step apart."""

    def __init__(self, world, fabric, world_size):
        self._world, self._fabric, self._world_size = world, fabric, world_size
        self._members, self._arrived, self._broken = [], {}, False

    def arrive(self, rank, step):
        if rank not in self._members:
            self._members.append(rank)
        self._arrived[step] = self._arrived.get(step, 0) + 1
        if self._broken:
            rank.after(self._world.latency(0.005), rank.lose_peer)
        elif self._arrived[step] == self._world_size:
            for member in self._members:
                self._world.after(self._world.latency(0.02), lambda member=member: self._complete(member, step))

    def _complete(self, rank, step):
        if all(self._fabric.connects(rank.machine, other.machine) for other in self._members):
            rank.after(0, lambda: rank.complete_collective(step))
        elif not self._broken and rank.alive:
            self._world.after(0.3, lambda: self._complete(rank, step))

    def break_off(self, leaver):
        """A rank has closed its connections. Those that cannot hear of it wait on."""
        hearers = [rank for rank in self._members if self._fabric.connects(leaver.machine, rank.machine)]
        self._broken |= len(hearers) == len(self._members)
        for rank in hearers:
            rank.after(self._world.latency(0.005), rank.lose_peer)
