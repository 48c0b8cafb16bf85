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


class NodeError(FatalError):
    """This machine cannot go on, though another one could."""

    status = REPLACE_NODE


class MisfitError(UsageError):
    """The checkpoint does not fit the objects that the script protects."""


class DamagedError(Exception):
    """A checkpoint is incomplete, or its bytes are not the ones that were written."""


class NotFiniteError(Exception):
    """The tensor of this key holds an infinity or a NaN, and must not."""
