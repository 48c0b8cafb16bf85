"""The links between agents, and the key-value store. Messages between agents are opaque here."""

import functools
import json
from collections import deque

from safelaunch import codec
from safelaunch.launcher.cluster.keyvalue import StoreError
from safelaunch.launcher.cluster.network import Link
from safelaunch.launcher.topic import Topic
from safelaunch.messages import Message

_BEATS = 8
_CONNECT_SECONDS = _STORE_SECONDS = 2.0
_CLOSED = "its connection closed"


class Fabric:
    """Which machines reach each other."""

    def __init__(self, world, node_seconds, encodes):
        """With `encodes`, every message goes through the real codec."""
        self.world, self.node_seconds, self.encodes = world, node_seconds, encodes
        self.ports = {}  # the machine behind each
        self._islands = []  # sets of machines that are cut off from all others

    def connects(self, one, other):
        return all((one in island) == (other in island) for island in self._islands)

    def partition(self, machines, seconds):
        self._islands.append(island := set(machines))
        self.world.after(seconds, lambda: self._islands.remove(island))


class Socket:
    """One end of a TCP connection: what it sends may be late, and is never out of order."""

    def __init__(self, machine, trusted):
        self.machine, self.link = machine, Link(self._send, self._close, trusted=trusted)
        self.peer, self.open = None, True
        self._fabric, self._world = machine.fabric, machine.world
        self._outbox, self._carrying, self._closing = deque(), False, False
        self._stalled_until, self._missed = 0.0, 0

    def stall(self, seconds):
        self._stalled_until = max(self._stalled_until, self._world.now + seconds)

    def beat(self):
        peer = self.peer
        heard = peer.open and peer.machine.agent.runs and peer._is_clear()
        self._missed = 0 if heard else self._missed + 1
        if self._missed >= _BEATS:
            self._end(f"it was silent for {self._fabric.node_seconds:g} s", silent=True)

    def hang_up(self):
        self.open = False
        self._close()

    def _is_clear(self):
        return self._world.now >= self._stalled_until and self._fabric.connects(self.machine, self.peer.machine)

    def _send(self, message):
        if not self._closing:
            self._put(codec.decode(Message, json.loads(codec.dumps(message))) if self._fabric.encodes else message)

    def _close(self):
        if not self._closing:
            self._closing = True
            self._put(None)

    def _put(self, message):
        self._outbox.append(message)
        if not self._carrying:
            self._carrying = True
            self._world.after(self._world.latency(0.002), self._carry)

    def _carry(self):
        if self.machine.vanished or not self.peer.open:
            return
        if not self._is_clear():
            self._world.after(self._world.random.uniform(0.05, 0.5), self._carry)  # TCP's next retransmission
            return
        # What was sent together need not arrive together.
        for _ in range(self._world.random.randint(1, 2 * len(self._outbox))):
            if self._outbox:
                self.peer.machine.clock.post(functools.partial(self.peer._receive, self._outbox.popleft()))
        self._carrying = bool(self._outbox)
        if self._carrying:
            self._world.after(self._world.latency(0.0005), self._carry)

    def _receive(self, message):
        if message is None:
            self._end(_CLOSED, silent=False)
        elif self.open:
            self._missed = 0
            self.link.deliver(message)

    def _end(self, how, silent):
        if self.open:
            self.hang_up()
            self.machine.clock.post(lambda: self.link.lose(how, silent))


class SimulatedNetwork:
    """One agent's `Connector`."""

    def __init__(self, machine):
        self.incoming = Topic()
        self._machine, self._fabric, self._sockets = machine, machine.fabric, []
        self._fabric.ports[machine.node.port] = machine
        self._beat()

    @property
    def sockets(self):
        return [socket for socket in self._sockets if socket.open]

    def connect(self, address, port):
        here, there = self._machine, self._fabric.ports[port]
        if there.vanished or not self._fabric.connects(here, there):
            link = Link()
            here.clock.later(_CONNECT_SECONDS, lambda: link.lose("timed out", silent=True))
            return link
        if not there.agent.alive:
            link = Link()
            here.clock.later(here.world.latency(0.002), lambda: link.lose("connection refused", refused=True))
            return link
        ours, theirs = Socket(here, trusted=True), Socket(there, trusted=False)
        ours.peer, theirs.peer = theirs, ours
        self._sockets.append(ours)
        there.network._accept(theirs)
        return ours.link

    def _accept(self, socket):
        self._sockets.append(socket)
        self._machine.clock.post(lambda: self.incoming.emit(socket.link))

    def _beat(self):
        self._sockets = self.sockets
        for socket in self._sockets:
            socket.beat()
        self._machine.agent.after(self._fabric.node_seconds / _BEATS, self._beat)


class SimulatedStore:
    """A store with leases, like etcd. It is beyond every partition."""

    def __init__(self, world):
        self._world, self._down_until = world, 0.0
        self._value = self._holder = None
        self._lease = self._lapses_at = 0.0

    @property
    def is_up(self):
        return self._world.now >= self._down_until

    @property
    def value(self):
        return self._value if self._world.now < self._lapses_at else None

    def put(self, value, holder, seconds):
        self._value, self._holder, self._lease, self._lapses_at = value, holder, seconds, self._world.now + seconds

    def renew(self, holder):
        if held := self.value is not None and self._holder is holder:
            self.put(self._value, holder, self._lease)
        return held

    def go_down(self, seconds):
        self._down_until = max(self._down_until, self._world.now + seconds)
        if self.value is not None:  # etcd gives every lease its full time again when it comes back
            self._lapses_at = max(self._lapses_at, self._down_until + self._lease)

    def forget(self):
        self._value = None


class StoreClient:
    """One agent's `KeyValue`."""

    def __init__(self, machine, store):
        self._machine, self._store = machine, store

    def _travel(self):
        machine = self._machine
        machine.agent.sleep(machine.world.latency(0.003))
        if not (self._store.is_up and machine.fabric.connects(machine, self._store)):
            machine.agent.sleep(_STORE_SECONDS)
            raise StoreError("timed out")

    def get(self, key):
        self._travel()
        value = self._store.value
        self._travel()
        return value

    def compare_and_set(self, key, expected, value, seconds):
        self._travel()
        if self._store.value == expected:
            self._store.put(value, self, seconds)
        value = self._store.value
        self._travel()  # the answer may be lost, with the change made
        return value

    def renew(self, key):
        self._travel()
        return self._store.renew(self)

    def wait(self, key, known, seconds):
        if self.get(key) == known:
            self._machine.agent.sleep(self._machine.world.random.uniform(0, seconds))
