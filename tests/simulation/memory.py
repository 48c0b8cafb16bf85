"""A machine's memory: the real held files and snapshot buffers, under a limit, and with bits that can flip."""

import os
import weakref
from pathlib import Path

from safelaunch import free_memory
from safelaunch.launcher.memory.held_files import HeldFiles
from safelaunch.memfiles import MemoryFile


def flipped(data, random):
    """With one bit changed."""
    at = random.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]


class SimulatedMemory(HeldFiles):
    """The limit is the setup's `room`. It goes with the agent, since nothing reads the memory of a dead one."""

    def __init__(self, machine):
        super().__init__(lambda: free_memory._SPARED_BYTES + self.free)
        self._machine, self._open = machine, weakref.WeakSet()

    @property
    def used(self):
        workers = self._machine.host.workers
        return self.nbytes() + (0 if workers is None else workers.buffers.taken)

    @property
    def free(self):
        return max(0, self._machine.setup.room - self.used)

    @property
    def open_files(self):
        """How many of the files that it has ever held still have their pages."""
        return len(self._open)

    def take(self, folder, name, file):
        super().take(folder, name, file)
        self._open.add(file)
        self._machine.truth.tiers.note_taken(self._machine, folder, name, self.get(Path(folder, name)))

    def write(self, path, data):
        """As a writer of shares hands its file over. Returns why it has failed, or None."""
        try:
            self.put_if_absent(path, [data])
        except OSError as error:
            return error.strerror
        return None

    def flip(self, random):
        """Spoil one of the files. Returns its folder and its name, or None if there is none."""
        if not (files := [(folder, name) for folder, names in self.listing().items() for name in names]):
            return None
        folder, name = random.choice(files)
        self.replace(folder, name, flipped(self.get(Path(folder, name)), random))
        return folder, name

    def replace(self, folder, name, data):
        """With another file, since the seals keep even us out of the first."""
        file = self._folders[folder][name] = MemoryFile.create(folder, name)
        os.write(file.descriptor, data)
        self._open.add(file)
