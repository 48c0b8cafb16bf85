"""The binary channel: reads of another machine's memory, which take time, and can be cut or spoilt on the way."""

import os
import types

import xxhash

from safelaunch.bulk import FetchError
from safelaunch.launcher.bulk.shelves import shelf_on
from safelaunch.transfer import note_moved

from .memory import flipped

_RETRANSMISSION_SECONDS = 0.25


class SimulatedChannel:
    """One machine's `BulkChannel`, which its ranks use too."""

    def __init__(self, machine):
        self._machine, self._world, self._finders = machine, machine.world, []
        self._cut_until, self._on_cut, self._on_flip = 0.0, None, None

    def serve(self, find):
        self._finders.append(find)

    def fetch(self, node, shelf, spans):
        where, checksums = shelf_on(node, shelf), []
        for span in spans:
            self._machine.truth.note_moment("mirror" if shelf.startswith("snapshot") else "copy", self._machine)
            place = span.name, span.offset, span.nbytes
            sent, received = self._read(self._machine.agent, where, *place, self._machine.setup.node_seconds)
            os.pwrite(span.into.descriptor, received, span.at)
            note_moved(span.nbytes)
            checksums.append(xxhash.xxh3_128_hexdigest(received))
            if checksums[-1] != (span.checksum or xxhash.xxh3_128_hexdigest(sent)):
                raise FetchError(where, span.name, "it does not match its checksum")
        return checksums

    def connection(self, rank, shelf):
        """A rank's `ShelfConnection`. The rank checks the bytes itself."""

        def read(name, offset, nbytes, places, seconds, check):
            (memory,) = places
            memory[:] = self._read(rank, shelf, name, offset, nbytes, seconds)[1]
            self._machine.truth.checks["reads from a peer"] += 1

        return types.SimpleNamespace(read=read, close=lambda: None)

    def _read(self, process, shelf, name, offset, nbytes, seconds):
        """The bytes as they were sent and as they arrived. Half of them leave before the others."""
        there, sent, half = self._machine.fabric.ports[shelf.port], b"", nbytes // 2
        for start, length in ((offset, half), (offset + half, nbytes - half)):
            if (how := self._travel(process, there, seconds)) is not None:
                raise FetchError(shelf, name, how, unreachable=True)
            if (part := there.channel._part(shelf.name, name, start, length)) is None:
                raise FetchError(shelf, name, "it does not hold that")
            sent += part
        for end in (self, there.channel):
            if end._on_flip is not None and sent:
                struck, end._on_flip = end._on_flip, None
                struck()
                return sent, flipped(sent, self._world.random)
        return sent, sent

    def _part(self, shelf, name, start, length):
        blob = next((blob for find in self._finders if (blob := find(shelf, name)) is not None), None)
        return None if blob is None or blob.nbytes < start + length else os.pread(blob.descriptor, length, start)

    def _travel(self, process, there, seconds):
        """Returns how the connection has broken, if it has."""
        process.sleep(self._world.latency(0.002))
        for _ in range(round(seconds / _RETRANSMISSION_SECONDS)):
            is_cut = self._is_cut() or there.channel._is_cut()
            if not (is_cut or there.vanished) and self._machine.fabric.connects(self._machine, there):
                if not there.agent.alive:
                    return "connection refused"
                if there.agent.runs:
                    return None
            process.sleep(_RETRANSMISSION_SECONDS)
        return f"it was silent for {seconds:g} s"

    # Faults. `on_strike` is called for the first read that suffers.

    def cut(self, seconds, on_strike):
        """Nothing passes to or from this machine's port, while the agents' links go on."""
        self._cut_until, self._on_cut = max(self._cut_until, self._world.now + seconds), on_strike

    def flip_next(self, on_strike):
        self._on_flip = on_strike

    def _is_cut(self):
        if is_cut := self._world.now < self._cut_until:
            struck, self._on_cut = self._on_cut, None
            self._machine.truth.tiers.note_channel_trouble(self._cut_until)
            if struck is not None:
                struck()
        return is_cut
