"""Exit statuses, and the errors that end a job with one clear message."""

FINISHED = 0
TRAINING_FAILED = 1
BAD_USAGE = 2
INTERNAL_FAULT = 70
REPLACE_NODE = 75
SIGNAL_BASE = 128


class FatalError(Exception):
    """The job cannot go on, and the message says why."""

    status = TRAINING_FAILED


class UsageError(FatalError):
    """The command line or the configuration is wrong. No restart can mend it."""

    status = BAD_USAGE


class MachineError(UsageError):
    """This machine rules the command line out, and others may not. `launcher/node/blame.py` judges which is wrong."""

    def __init__(self, text: str, code: int | None = None, path: str | None = None) -> None:
        """`code` is the system's error number, and `path` the file or folder that a flag names."""
        super().__init__(text)
        self.code, self.path = code, path


class NodeError(FatalError):
    """This machine cannot go on, though another one could."""

    status = REPLACE_NODE


class StorageError(OSError, NodeError):
    """A read has failed each time that it was tried. That says nothing about the data, which may well be whole."""

    def __str__(self) -> str:
        return f"the storage keeps failing to read {self.filename}: {self.strerror}"


class MisfitError(UsageError):
    """The checkpoint does not fit the objects that the script protects."""


class DamagedError(Exception):
    """A checkpoint is incomplete, or its bytes are not the ones that were written."""


class NotFiniteError(Exception):
    """The tensor of this key holds an infinity or a NaN, and must not."""
