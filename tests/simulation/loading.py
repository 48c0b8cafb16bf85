"""Reads a checkpoint as a restarted rank does, through the real reader, and compares it with the model."""

import functools
import os
from typing import NamedTuple

import torch

from safelaunch.checkpoint import MANIFEST, Manifest
from safelaunch.handlers.control.memory_tiers import AgentTier, PeerTier
from safelaunch.reader import Reader
from safelaunch.saved import Saved
from safelaunch.tiers import CheckpointFiles, StorageTier

from . import model
from .storage import RankStorage


class Loaded(NamedTuple):
    manifest: Manifest
    tensors: dict
    random: int | None
    scheduler: int


def load(source, layout, rank, world_size):
    with Reader(source, rank) as reader:
        saved, tensors = Saved.read(reader, rank, world_size), {}
        for piece in model.pieces(layout, rank, world_size)[0]:
            reader.read_into(piece.key, target := torch.empty(piece.sizes), piece.offsets)
            tensors[piece.key] = model.from_memory(target.numpy())
        return Loaded(reader.manifest, tensors, saved.own.get("random"), saved.shared["scheduler"])


def restore(rank, folder):
    """On a task of the rank: load from the nearest tier, as `handlers/control/restoring.py` does."""
    machine = rank.machine
    tiers = [own := AgentTier(_Borrower(rank), folder.name)]
    if own.elsewhere is not None:
        tiers.append(peers := PeerTier(own.elsewhere, rank.rank))
        connect = functools.partial(machine.channel.connection, rank)
        peers._files._connection = lambda number: connect(own.elsewhere.shelves.shelves[number])
    tiers.append(StorageTier(folder, RankStorage(rank)))
    try:
        return load(CheckpointFiles(folder, tiers), machine.setup.layout, rank.rank, rank.attempt.start.world_size)
    finally:
        for tier in tiers:
            tier.close()


class _Borrower:
    def __init__(self, rank):
        self._rank, self._machine = rank, rank.machine

    def borrow(self, checkpoint, name):
        self._rank.sleep(self._rank.world.latency(0.001))
        while not self._machine.agent.runs:
            self._rank.sleep(0.25)
        file = self._machine.host.held.find(checkpoint, name)
        places = (
            found for found in self._rank.attempt.start.held if (found.checkpoint, name) == (checkpoint, MANIFEST)
        )
        self._machine.truth.checks["reads from the agent"] += file is not None
        return None if file is None else os.dup(file.descriptor), next(places, None)


class KnownFiles:
    """A tier that has these bytes, by the file's name."""

    def __init__(self, files):
        self._files = files

    def manifests(self):
        yield "memory", self._files[MANIFEST]

    def stride(self, name):
        return 1 << 20

    def fills(self, name, position, memory):
        if len(part := self._files.get(name, b"")[position : position + len(memory)]) == len(memory):
            memory[:] = part
            yield "memory"

    def close(self):
        pass


def flaw(step, tensors, layout, rank, world_size):
    """How a rank's tensors differ from those of an undisturbed run after `step`, or None."""
    for piece in model.pieces(layout, rank, world_size)[0]:
        if not model.is_finite(tensors[piece.key]):
            return f"rank {rank}'s {piece.key} is not finite"
        if tensors[piece.key] != model.expected(piece, step, rank):
            return f"rank {rank}'s {piece.key} is not that of step {step}"
    return None
