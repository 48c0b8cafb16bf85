"""A node's simulated workers, behind the interface that the real `node/workers.py` and `node/buffers.py` serve."""

import functools
import signal
from collections import deque
from pathlib import Path

from safelaunch import messages as m
from safelaunch.checkpoint import DATA_SUFFIX
from safelaunch.launcher.protocol import orders

from .buffers import SimulatedBuffers, SimulatedMirrors, fill
from .memory import SimulatedMemory
from .rank import Rank
from .state import data_file, not_finite


class SimulatedHost:
    """A `WorkerHost`."""

    warm = True

    def __init__(self, machine):
        self._machine, self._ready_at = machine, machine.world.now + machine.world.random.uniform(0, 2)
        self.workers = None  # the latest
        self.held = SimulatedMemory(machine)
        machine.channel.serve(lambda shelf, name: self.workers and self.workers.copies.find(shelf, name))

    def use_seed(self, seed):
        pass

    def await_ready(self):
        clock = self._machine.clock
        return not clock.until(lambda: clock.signals, self._ready_at - clock.now())

    def open(self, start, on_message):
        self.workers = SimulatedWorkers(self._machine, start, on_message)
        return self.workers


class SimulatedWorkers:
    """A `WorkerSet`."""

    def __init__(self, machine, start, on_message):
        self.machine, self.attempt, self.closed = machine, machine.truth.note_start(machine, start), False
        self.ranks = {rank: Rank(self, rank) for rank in start.ranks()[machine.node.id]}
        self._world, self._clock, self._on_message = machine.world, machine.clock, on_message
        self._from, self._to = ({rank: deque() for rank in self.ranks} for _ in range(2))
        self._connected, self._codes, self._standing = set(), {}, {}
        self.buffers, self._given = SimulatedBuffers(), {}
        self.copies = SimulatedMirrors(machine.clock, machine.channel, self.buffers, start.attempt)

    @property
    def busy(self):
        return any(self._codes.get(rank) != 0 for rank in self.ranks)

    def spawn(self):
        for rank in self.ranks.values():
            self.attempt.add(rank)
            rank.boot()
        self._look_for_stopped()
        self.attempt.note_moment("start", self.machine)
        self._clock.until(lambda: False, self._world.latency(0.02))

    def send(self, rank, message):
        if isinstance(message, m.Notice | m.Reopen | m.Release):
            self._standing[rank] = None if isinstance(message, m.Reopen) else message
        elif isinstance(message, m.Assign):
            self._given[rank, message.buffer] = self.buffers.assign(rank, message)
        self.attempt.note_order(self.machine, message)
        if rank in self._connected:
            worker, queue = self.ranks[rank], self._to[rank]
            queue.append(message)
            worker.after(self._world.latency(0.002), lambda: worker.obey(queue.popleft()))

    def signal(self, number):
        for worker in self.ranks.values():
            worker.die(-number)
        self.attempt.note_moment("Signal", self.machine)

    def progress(self, rank):
        return self.ranks[rank].state.progress

    def read(self, rank, with_records):
        records = tuple(self.ranks[rank].state.records)
        self._pass_on(rank)
        packed = tuple(record.pack() for record in records) if with_records else ()
        return orders.Page(rank, self.progress(rank), tuple(record.seconds for record in records), packed)

    def dump(self, order):
        worker = self.ranks[order.rank]
        if order.wake and worker.is_stopped:
            worker.is_stopped = False
            worker.resume()
        self._clock.until(lambda: False, 0.01)
        return "in train\n"

    def room(self):
        return self.machine.host.held.free + self.buffers.taken

    def copied_record(self, rank, reply):
        return self.buffers.record(rank, reply)

    def writing(self, order):
        storage = self.machine.host.held if order.held else self.machine.storage

        def write():
            written = []
            for portion in order.portions:
                self.machine.agent.sleep(self._world.latency(0.05))
                if self.closed:
                    return orders.Flushed((), "it was given up")
                tensors = self.buffers.tensors(order.side, portion)
                if (problem := not_finite(tensors)) is not None:
                    return orders.Flushed((), problem)
                data, entry = data_file(f"__{portion.rank}_0{DATA_SUFFIX}", tensors, self.machine.setup.tables)
                try:
                    storage.put_if_absent(Path(order.folder, entry.file), [data])
                except OSError as error:
                    return orders.Flushed((), error.strerror)
                written.append(entry)
            return orders.Flushed(tuple(written))

        return self.copies.checking(order, write)

    def note_failures(self, report):
        pass

    def close(self):
        self.attempt.note_close(self.machine, list(self.ranks.values()))
        self.kill()
        self.copies.clear()
        self.buffers.close()
        self._given.clear()

    def kill(self, silently=False):
        self.closed = True
        for worker in self.ranks.values():
            worker.kill() if silently else worker.die(-signal.SIGKILL)

    # For the ranks.

    def connect(self, rank):
        self.hear(rank, orders.Connected())

    def hear(self, rank, message):
        self._from[rank].append(message)
        if len(self._from[rank]) == 1:
            self._clock.later(self._world.latency(0.002), functools.partial(self._pass_on, rank))

    def fill_buffer(self, rank, order, record):
        stored = fill(self._given[rank, order.buffer], order, self.ranks[rank].state.tensors, record)
        self.attempt.note_copy(self.ranks[rank], order)
        self.machine.truth.tiers.check_room(self.machine)
        return stored

    def note_death(self, rank, code, stack):
        """The socket closes at once. The exit status comes by way of the template, and may be later than a victim's."""

        def reaped():
            self._pass_on(rank)
            self._codes[rank] = code
            if not self.closed:
                self._on_message(rank, orders.Gone(code, stack, False))

        if rank in self._connected or self._from[rank]:
            self.hear(rank, orders.Disconnected(left=True))
        slower = self.machine.setup.kill_seconds if code == -signal.SIGKILL else 0.0
        self._clock.later(min(1.0, self._world.latency(0.05)) + slower, reaped)

    def _pass_on(self, rank):
        while self._from[rank] and not self.closed:
            message = self._from[rank].popleft()
            if isinstance(message, orders.Disconnected):
                self._connected.discard(rank)
            elif isinstance(message, orders.Connected):
                self._connected.add(rank)
                if (standing := self._standing.get(rank)) is not None:
                    self.send(rank, standing)
            self._on_message(rank, message)

    def _look_for_stopped(self):
        if not self.closed:
            for rank, worker in self.ranks.items():
                if worker.is_stopped and worker.alive:
                    self._on_message(rank, orders.Stopped())
            self._clock.later(4 * m.PULSE_SECONDS, self._look_for_stopped)
