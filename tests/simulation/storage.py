"""One machine's way to the run directory: the real folder storage, with delays, stalls and errors between its calls."""

import contextlib
import errno
import os

from safelaunch.folder_storage import FILE_SYSTEM, FolderStorage

_OF_ANY_CALL = {"storage error": errno.EIO}
_OF_WRITES = {**_OF_ANY_CALL, "full disk": errno.ENOSPC}
_OF_PUBLISHED = {**_OF_ANY_CALL, "read error": errno.ESTALE}


class UnreliableStorage(FolderStorage):
    def __init__(self, machine):
        self._machine, self._world, self._truth = machine, machine.world, machine.truth
        self._until = dict.fromkeys(("storage stall", "slow storage", "full disk", "storage error", "read error"), 0.0)
        self.verified = []  # the paths that it has read to their end
        self.block_seconds = 0.0
        self.misreads = self.ranks_misread = False
        self._on_strike = {}

    def trouble(self, kind, seconds, on_strike):
        """`on_strike` is called for the first call that suffers."""
        self._until[kind], self._on_strike[kind] = max(self._until[kind], self._world.now + seconds), on_strike

    def _suffers(self, kind):
        if suffers := self._world.now < self._until[kind]:
            self._on_strike.pop(kind, lambda: None)()
            self._truth.note_storage_trouble(self._until[kind], excuses=kind not in ("read error", "slow storage"))
        return suffers

    def waits(self, errors):
        yield self._world.random.uniform(0, 1) if self._suffers("slow storage") else self._world.latency(0.001)
        while self._suffers("storage stall"):
            yield self._until["storage stall"] - self._world.now + 1e-3
        for kind, number in errors.items():
            if self._suffers(kind):
                raise OSError(number, os.strerror(number))

    def _reach(self, errors=_OF_ANY_CALL):
        assert not self._machine.clock.on_agents_thread, "a stalled storage would hold up the agent's thread"
        for seconds in self.waits(errors):
            self._machine.agent.sleep(seconds)

    def writing(self, path, data):
        """A rank's write, as a generator of waits. Returns why it has failed, or None."""
        try:
            yield self._world.latency(0.05)
            yield from self.waits(_OF_WRITES)
            FILE_SYSTEM.put_if_absent(path, [data])
        except OSError as error:
            return error.strerror
        return None

    def put(self, path, data):
        self._reach(_OF_WRITES)
        super().put(path, data)

    def put_if_absent(self, path, parts=()):
        if is_claim := path.parent.name == "attempts":
            self._truth.note_moment("claim", self._machine)
        self._reach(_OF_WRITES)
        is_claim = is_claim and not path.exists()
        try:
            super().put_if_absent(path, parts)
        finally:  # a write that has been given up still leaves its file
            if is_claim and path.exists():
                self._truth.note_claim(int(path.stem.removeprefix("attempt-")), self._machine, is_late=bool(parts))

    def put_whole(self, path, parts):
        self._truth.note_moment("store", self._machine)
        super().put_whole(path, self._in_halves(parts))

    def _in_halves(self, parts):
        for part in parts:
            yield part[: len(part) // 2]
            self._reach(_OF_WRITES)
            yield part[len(part) // 2 :]

    def errors_of_reading(self, path):
        return _OF_PUBLISHED if path.parent.name in self._truth.published else _OF_ANY_CALL

    def _open(self, path, flags=os.O_RDONLY):
        """Every read begins here, and so does each retry."""
        self._reach(self.errors_of_reading(path))
        return super()._open(path, flags)

    def _pause(self, seconds):
        self._machine.agent.sleep(seconds)

    def blocks(self, path):
        self._truth.note_moment("verify", self._machine)
        for block in super().blocks(path):
            if self.block_seconds:
                self._machine.agent.sleep(self.block_seconds)
            yield bytes(block)[::-1] if self.misreads else block
        self.verified.append(path)

    def list(self, folder):
        return sorted(super().list(folder))

    def delete(self, path):
        self._reach()
        super().delete(path)

    def fill(self, path, data):
        self._truth.note_moment("record" if path.parent.name == "attempts" else "publish", self._machine)
        self._reach(_OF_WRITES)
        super().fill(path, data)

    def begin(self, manifest):
        self._reach(_OF_WRITES)
        super().begin(manifest)

    def publish(self, manifest, data):
        super().publish(manifest, data)
        self._truth.note_publish(self._machine, manifest.parent)
        self._reach()  # the syncs that follow the rename

    def retract(self, manifest):
        self._truth.note_moment("prune", self._machine)
        self._reach()
        if manifest.exists():
            self._truth.note_removal(self._machine, manifest.parent)
        super().retract(manifest)

    def reading(self, folder):
        """As on a file system that has no locks on folders, where only the fencing rules protect a checkpoint."""
        return contextlib.nullcontext()

    removing = reading


class RankStorage(FolderStorage):
    """A rank's reads, which meet the troubles of its machine's storage."""

    def __init__(self, rank):
        self._rank, self._storage = rank, rank.machine.storage

    def _open(self, path, flags=os.O_RDONLY):
        self._rank.machine.truth.checks["reads from the storage"] += 1
        for seconds in self._storage.waits(self._storage.errors_of_reading(path)):
            self._pause(seconds)
        return super()._open(path, flags)

    def file(self, path):
        file = super().file(path)

        def misread(memory, position, read_into=file.read_into):
            length = read_into(memory, position)
            memory[0] ^= 1
            return length

        if self._storage.ranks_misread:
            file.read_into = misread
        return file

    def _pause(self, seconds):
        if seconds > 0.2:
            self._rank.attempt.note_held_up(self._rank)
        self._rank.sleep(seconds)
