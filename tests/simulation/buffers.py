"""The real snapshot buffers and mirrors of a node, filled and written out without a worker or a thread."""

import os

from safelaunch import messages as m
from safelaunch.launcher.node.buffers import SnapshotBuffers
from safelaunch.launcher.node.mirrors import SnapshotMirrors
from safelaunch.tensorfile import aligned

from . import model
from .memory import flipped

_RECORD_BYTES = 1024


class SimulatedBuffers(SnapshotBuffers):
    @property
    def taken(self):
        return sum(buffer.taken() for buffer in self._all())

    def assign(self, rank, order):
        """Returns the buffer that the rank is to fill."""
        return self.provide(rank, order, _RECORD_BYTES)[0]

    def tensors(self, side, portion):
        descriptor = self.pair(side, portion.rank)[0].descriptor
        places = zip(portion.pieces, portion.stored, strict=True)
        return {piece.key: os.pread(descriptor, piece.nbytes, at.data) for piece, at in places}


def fill(buffer, order, tensors, record):
    stored, position = [], 0
    for key in order.keys:
        stored.append(m.Stored(key, model.STRIDES, position, position))
        position += aligned(os.pwrite(buffer.descriptor, model.to_memory(tensors[key]), position))
    os.pwrite(buffer.descriptor, record, order.record_at)
    return tuple(stored)


class SimulatedMirrors(SnapshotMirrors):
    def flip(self, random):
        """Spoil a whole copy of another node's share. Returns its rank, or None if there is none."""
        if not (whole := [(rank, mirror) for (_, rank), mirror in self._mirrors.items() if mirror.checked]):
            return None
        rank, mirror = random.choice(whole)
        extent, descriptor = random.choice(mirror.checked), mirror.own.descriptor
        os.pwrite(descriptor, flipped(os.pread(descriptor, extent.nbytes, extent.start), random), extent.start)
        return rank
