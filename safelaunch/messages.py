"""Every message between the agent, its template and its workers."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from typing import ClassVar, Literal

AGENT_VARIABLE = "SAFELAUNCH_AGENT"
RUN_DIR_VARIABLE = "SAFELAUNCH_RUN_DIR"

PULSE_SECONDS = 0.5
DUMP_SIGNAL = int(signal.SIGRTMAX) - 5  # a worker and its forks answer it with their stacks

# How far a rank's small state binds it: not at all, to this world size, or so that no other rank's can stand in for it.
FREE, SAME_SIZE, IRREPLACEABLE = range(3)

FailureKind = Literal["exception", "signal", "exit", "hang", "node_lost"]


class Message:
    """Base of all that travels on a channel or between agents, under the name of its class."""

    kinds: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        assert cls.__name__ not in Message.kinds, f"two messages are named {cls.__name__}"
        Message.kinds[cls.__name__] = cls


@dataclass(frozen=True)
class Piece:
    """The box of one large tensor that a rank holds. For a plain tensor the box is all of it."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int
    sampled: int  # how many of its bytes each commit samples
    finite: bool = False  # whether it must be
    aliases: tuple[str, ...] = ()  # other keys of the same tensor, as with tied weights
    counted: bool = True  # whether each commit notes how often it has been written to
    family: str = ""  # shared by the tensors that an optimizer keeps for one parameter


@dataclass(frozen=True)
class Layout:
    """How a rank's large state is related to that of other ranks, and what its records say of that."""

    # By key, the name of the ranks on which torch keeps that piece equal: a DDP wrapper's group, or a device mesh.
    replicated: dict[str, str] = field(default_factory=dict)
    broadcast: tuple[str, ...] = ()  # the buffers that DDP rewrites
    watched: tuple[str, ...] = ()  # the pieces that every commit digests
    groups: tuple[str, ...] = ()  # the process groups whose collectives every commit counts
    joins: bool = False  # whether DDP's `Join` is in use


@dataclass(frozen=True)
class Stored:
    """Where in a file a piece was written."""

    key: str
    strides: tuple[int, ...]
    start: int  # of the header
    data: int  # of the raw bytes
    file: int = 0  # from 1, one of `Written.still`. In a snapshot, 1 is the buffer that both sides have in common
    digest: str = ""  # in a snapshot, of a piece that has not been changing


@dataclass(frozen=True)
class StillFile:
    """A data file of pieces that have not been changing, new or taken over from an earlier checkpoint."""

    file: str
    size: int
    checksum: str
    used: int  # how many of its bytes this writer's pieces take
    table: str = ""  # as in `FileEntry`


@dataclass(frozen=True)
class Ingredient:
    """A piece in a still file. `start` and `data` are as in `Stored`."""

    place: str  # its key and its offsets
    start: int
    data: int
    end: int
    label: bytes


@dataclass(frozen=True)
class Recipe:
    """What it takes to make a still file again from the pieces in it. The first four fields are as in `StillFile`."""

    file: str
    size: int
    checksum: str
    table: str
    ingredients: tuple[Ingredient, ...]
    checkpoints: tuple[str, ...] = ()  # that have had the file
    common: bool = False  # every writer is given it, and so may leave the making to another


@dataclass(frozen=True)
class Basis:
    """Where a checkpoint's writers look for still files."""

    latest: str | None = None  # the name of a checkpoint
    renew: bool = False  # whether there is time to write a second copy of one


@dataclass(frozen=True)
class Setback:
    """Why a rank wants the job to go back, and how far."""

    cause: Literal["rewind", "nonfinite"]
    steps: int = 0  # at least this many finished ones
    skip_batches: int = 0
    used: tuple[int, ...] = ()  # in a replay: the batches that the attempt had used, after each of its steps
    began_here: bool = False  # the rank's own loss or gradients were not finite


@dataclass(frozen=True)
class Fault:
    """What a worker can say of its own failure."""

    kind: FailureKind
    message: str
    traceback: str
    exit_code: int = 1
    from_peer: bool = False  # a communication error: what a rank gets when another one goes away
    outside_training: bool = False  # it is known to belong to no step
    setback: Setback | None = None
    aside: bool = False  # another thread found it, and the script has not met it


@dataclass(frozen=True)
class Sight:
    """Digests of what a step's first call of a protected module saw. It is empty if there was no such call."""

    shapes: tuple[str, ...] = ()  # of the input tensors, with their types
    values: tuple[str, ...] = ()  # an empty one is not known
    generators: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Collective:
    """One that is in flight, from the flight recorder."""

    name: str
    group: str
    number: int  # in its group's sequence; 0 for a send or a receive
    sizes: str
    timeout: float


# Worker to agent.


@dataclass(frozen=True)
class Hello(Message):
    rank: int


@dataclass(frozen=True)
class Protected(Message):
    """The script's `protect` returned, at `step`. It is call number `call` of the run, and `made` of this start."""

    call: int
    step: int
    made: int = 0


@dataclass(frozen=True)
class Witnessed(Message):
    """What followed each of the commits from `since` to `serial`."""

    call: int
    since: int
    serial: int
    sight: Sight
    broken_off: int = 0  # as in `Progress`


@dataclass(frozen=True)
class Checked(Message):
    """How a rank's resume compared with the witness, if it did not differ."""

    outcome: Literal[
        "matched", "no witness", "the world size changed", "the settings changed", "batches were passed over"
    ]
    said: str = ""  # for the console


@dataclass(frozen=True)
class NotExact(Message):
    """A rank has found that its resume is not exact. Of the findings on one topic, the user reads the first."""

    reason: str
    topic: str


@dataclass(frozen=True)
class NotFinite(Message):
    """This piece has stopped being finite, and the rank trains on."""

    step: int
    key: str


@dataclass(frozen=True)
class Replayed(Message):
    """The step of `Welcome.replay` was finite this time."""


@dataclass(frozen=True)
class Inventory(Message):
    """The large state from commit `serial` on, and full digests of those pieces that were read then."""

    call: int
    serial: int
    pieces: tuple[Piece, ...]
    digests: dict[str, str]
    tie: int = FREE
    own: dict[str, str] = field(default_factory=dict)  # digests of the random state, by part
    writes: dict[str, int] = field(default_factory=dict)  # how often each digested piece had been written to
    changed: tuple[str, ...] = ()  # the digested pieces that have had another digest before
    layout: Layout = field(default_factory=Layout)
    partial: bool = False  # it only adds digests to the inventory before


@dataclass(frozen=True)
class Pulse(Message):
    beat: int
    steps: int
    collectives: int
    waiting_in: str | None = None
    loading: bool = False
    in_long_section: bool = False
    moves: int = 0  # all progress but collectives: steps, commits, long sections, and batches that it was seen to load
    trained: bool = True  # whether it has made a step since it started
    on_nccl: bool = False  # whether it has an NCCL group
    # These three are filled in only when nothing has moved since the pulse before.
    collective: Collective | None = None
    stack: str = ""
    handling: Fault | None = None
    restored: int | None = None  # the bytes that a restore in progress has read


@dataclass(frozen=True)
class Ended(Message):
    """The script has returned."""


@dataclass(frozen=True)
class Failed(Message):
    fault: Fault


@dataclass(frozen=True)
class Interrupted(Message):
    """An exception has ended a framework's loop, and the rank waits for `Proceed`. The script may yet catch it."""

    fault: Fault


@dataclass(frozen=True)
class Unwound(Message):
    """After `Interrupted`: the framework's exception hooks have returned."""


@dataclass(frozen=True)
class Handling(Message):
    """The rank entered a collective while handling this exception. None: it has since carried on."""

    fault: Fault | None


@dataclass(frozen=True)
class Refused(Message):
    """The job is misconfigured in a way that only a worker can see."""

    reason: str


@dataclass(frozen=True)
class Remark(Message):
    """Something that the user should read once, however many ranks say it."""

    text: str


@dataclass(frozen=True)
class Status(Message):
    """A rank's answer to census number `census`. It is sent again whenever it changes."""

    census: int
    call: int
    serial: int
    since: int  # the large state has not changed from this commit to `serial`
    dirty: str | None  # why the large state is not that of `serial`
    updating: bool  # inside the gate, so it may yet commit
    waiting_in: str | None = None
    handling: Fault | None = None


@dataclass(frozen=True)
class Written(Message):
    file: str
    size: int
    checksum: str
    stored: tuple[Stored, ...]
    still: tuple[StillFile, ...] = ()
    table: str = ""  # as in `FileEntry`


@dataclass(frozen=True)
class WriteFailed(Message):
    file: str
    reason: str
    not_finite: bool = False


@dataclass(frozen=True)
class Due(Message):
    """An interval falls on this step. The rank waits for `Assign` or `Skip`."""

    call: int
    step: int


@dataclass(frozen=True)
class Copied(Message):
    number: int
    stored: tuple[Stored, ...] | None  # None: it was past the step, or its state no longer fits the order
    record: int  # the length of its record
    seconds: float  # that it cost training
    changed: str = ""  # the piece for which it is dropped, since that changed while it was copied behind the next step


@dataclass(frozen=True)
class Finished(Message):
    """The rank's training loop is over. It keeps its state until `Proceed`."""

    call: int
    serial: int


@dataclass(frozen=True)
class Idle(Message):
    """The answer to `Release`: killing this worker now cuts nothing short."""


# Agent to worker.


@dataclass(frozen=True)
class Welcome(Message):
    """Comes with the descriptors of the crash file, the stack file, the journal and the console's cursor."""

    world_size: int
    seed: int
    error_file: str
    resume: tuple[str | None, ...]  # the checkpoint for each call of `protect`, in order
    unprotectable: str | None = None  # why `protect` must refuse
    extending: bool = False  # the run had ended with success, and has been launched again
    frameworks_off: tuple[str, ...] = ()  # the names of those that are not protected unasked
    every: tuple[int, ...] = ()  # the intervals that are given in steps
    signals: tuple[int, ...] = ()  # those on which the agent saves and stops
    nodes: int | None = None  # how many this attempt has, in a job that may have more than one
    strict: bool = False  # --strict-resume
    relaunched: bool = False  # an earlier launch wrote the last of the checkpoints
    skip_batches: int = 0  # to pass over, as the last of the checkpoints is resumed
    take_new_settings: bool = False
    command: tuple[str, ...] = ()  # the part of the leader's command line that bears on results
    on_nonfinite: str = "warn"
    replay: int | None = None  # up to this step, which was not finite before, every commit reads all of its state
    notes: dict[str, bytes | None] = field(default_factory=dict)  # by path, as earlier workers have `Noted` them
    run_dir: str = ""  # its location, which in a bucket is not the folder that RUN_DIR_VARIABLE names
    relay: str = ""  # the address at which the agent serves buckets
    handles_nccl_errors: bool = False  # the user has told torch to leave them to the script


@dataclass(frozen=True)
class Notice(Message):
    """Close the gate, and answer with a `Status`."""

    census: int
    failure: bool


@dataclass(frozen=True)
class Stopping(Message):
    """The agent has had a signal, and will end the workers itself."""


@dataclass(frozen=True)
class Allow(Message):
    """Let updates through, up to and including commit `serial`."""

    serial: int


@dataclass(frozen=True)
class Write(Message):
    directory: str
    file: str
    serial: int
    keys: tuple[str, ...]
    basis: Basis = Basis()
    held: bool = False  # into memory that passes to the agent, and not to the storage
    recipes: tuple[Recipe, ...] = ()  # then these stand in for `basis`


@dataclass(frozen=True)
class Digest(Write):
    """Read these pieces as for a `Write`, but send their digests in an `Inventory`. `file` only labels the answer."""


@dataclass(frozen=True)
class Assign(Message):
    """At `step`, copy these pieces and the commit's record into the buffers whose descriptors come with this."""

    number: int
    call: int
    step: int
    buffer: int
    nbytes: int
    record_at: int
    keys: tuple[str, ...]
    digest: tuple[str, ...] = ()  # the pieces whose digests it must send first
    wait: bool = False  # training is to wait for the copy, which then cannot be spoilt


@dataclass(frozen=True)
class Skip(Message):
    call: int
    step: int


@dataclass(frozen=True)
class Reopen(Message):
    """The save is over and training goes on."""


@dataclass(frozen=True)
class Proceed(Message):
    """The answer to `Finished` and `Interrupted`. `checkpoint` is for the one rank that is to write files from it."""

    checkpoint: str | None = None


@dataclass(frozen=True)
class Release(Message):
    """The attempt is over. With `quiet`, the agent has shown the error and the worker must add nothing."""

    quiet: bool
    checkpoint: str | None = None  # as in `Proceed`


# Between the agent and the template.


@dataclass(frozen=True)
class Program:
    """What the user asked to run."""

    mode: Literal["script", "module", "run_path", "binary"]
    target: str
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Prepare(Message):
    program: Program
    warm: bool
    preload: tuple[str, ...]
    compiler: bool = True  # whether to import it for a script that compiles


@dataclass(frozen=True)
class Ready(Message):
    """The template has done its imports."""


@dataclass(frozen=True)
class Spawn(Message):
    rank: int
    program: Program
    cold_command: tuple[str, ...]
    environment: dict[str, str]
    stdout: str
    stderr: str
    hash_seed: str | None


@dataclass(frozen=True)
class Spawned(Message):
    rank: int
    pid: int


@dataclass(frozen=True)
class Cold(Message):
    """From the template or a worker: workers cannot be forked, for this reason."""

    reason: str


@dataclass(frozen=True)
class Exited(Message):
    pid: int
    code: int  # negative for a signal, as in subprocess
