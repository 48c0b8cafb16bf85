"""A stand-in for `exec python` that has imported torch already, since those imports are most of a small job's time.

A server imports torch, and nothing of safelaunch. For each request it forks a process that takes on the caller's
descriptors, variables and namespaces, becomes the caller's own child, and runs the command as `python` would.

Such a process differs from a new interpreter in what was settled at the server's start: the hash seed, one thread for
torch, unbuffered output, the command line in /proc, and whatever torch reads as it is imported. A test that depends
on one of those has the marker `fresh` or `fresh_workers`.

Tests with the marker `hf` have a second server, which has imported `HUGGING_FACE` too. In its forks safelaunch finds
those libraries loaded, so a test of the template's imports, or of an import hook, has one of those markers too.
"""

import atexit
import builtins
import contextlib
import ctypes
import fcntl
import gc
import importlib
import importlib.util
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import types
from dataclasses import asdict, dataclass

MARK = "TEST_JOB_MARK"  # the variable by which a test finds all the processes of a launcher
MARK_LENGTH = 16
_MODULES = ("torch", "torch._dynamo", "torch.distributed.run", "torch.distributed.checkpoint", "numpy.random")
# Not TRL, whose import patches transformers. Accelerate imports DeepSpeed wherever it is installed.
HUGGING_FACE = (
    *("transformers.trainer", "transformers.trainer_seq2seq", "transformers.models.gpt2.modeling_gpt2"),
    *("accelerate", "peft", "datasets", "deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer"),
)
_READ_BY_HUGGING_FACE = (
    "HF_",
    "HUGGINGFACE_",
    "TRANSFORMERS_",
    "DATASETS_",
    "USE_",
    "DS_",
    "XDG_",
    "HOME",
    "PYTHONPATH",
)
_GLOO_ADAPTER = os.path.abspath(f"{__file__}/../../../handlers/failure/gloo_adapter.py")
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_FREE_DESCRIPTORS = 512  # above any that a caller passes on
_libc = ctypes.CDLL(None, use_errno=True)
_libc.getenv.restype = ctypes.c_void_p
_execute_child = subprocess.Popen._execute_child


@dataclass(frozen=True)
class Request:
    arguments: list[str]  # those of `python`
    environment: dict[str, str]
    directory: str
    descriptors: list[int]  # the number that each descriptor sent with the request gets
    new_session: bool
    namespaces_of: int | None
    preloads_children: bool


def hugging_face_settings(environment):
    """The variables on which the import of `HUGGING_FACE` depends. With no GPU, DeepSpeed picks the CPU itself."""
    chosen = {key: value for key, value in environment.items() if key.startswith(_READ_BY_HUGGING_FACE)}
    return {"DS_ACCELERATOR": "cpu", **chosen}


class PreloadedPython:
    """The caller's end of a server, which ends when this is closed. The caller must be an ancestor of the server."""

    def __init__(self, connection):
        self._connection = connection

    @classmethod
    @contextlib.contextmanager
    def started(cls, environment, modules=()):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        environment = {**environment, MARK: "-" * MARK_LENGTH, "OMP_NUM_THREADS": "1"}
        if modules:  # PYTHONPATH may lead to other versions of them
            environment |= hugging_face_settings(environment)
        else:
            environment.pop("PYTHONPATH", None)
        command = [sys.executable, "-u", __file__, str(theirs.fileno()), *modules]
        with theirs:
            server = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        try:
            with ours:
                yield cls(ours)
        finally:
            server.kill()
            server.wait()

    def popen(self, command, namespaces_of=None, preloads_children=True, **options):
        """As `subprocess.Popen`, for a command that begins with `sys.executable`."""

        def execute(*arguments):
            self._execute(arguments, namespaces_of, preloads_children)

        return type("Popen", (subprocess.Popen,), {"_execute_child": execute})(command, **options)

    def replace_exec(self):
        """From now on, this process's own calls of `subprocess.Popen` for Python come here."""

        def execute(process, command, *rest):
            if command[0] != sys.executable or command[1] == "-I":  # which must import nothing
                return _execute_child(process, command, *rest)
            # Workers and the template get -u. The others are the launchers that a drill starts.
            return self._execute((process, command, *rest), None, command[1] != "-u")

        subprocess.Popen._execute_child = execute

    def _execute(self, arguments, namespaces_of, preloads_children):
        call = inspect.signature(_execute_child).bind(*arguments).arguments
        process = call["self"]
        streams = enumerate((call["p2cread"], call["c2pwrite"], call["errwrite"]))
        descriptors = {number: number if given == -1 else given for number, given in streams}
        descriptors.update({number: number for number in call["pass_fds"]})
        request = Request(
            [os.fspath(argument) for argument in call["args"][1:]],
            {key: os.fspath(value) for key, value in (call["env"] or os.environ).items()},
            os.path.abspath(call["cwd"] or "."),
            list(descriptors),
            call["start_new_session"],
            namespaces_of,
            preloads_children,
        )
        with _adopting_orphans():
            socket.send_fds(self._connection, [json.dumps(asdict(request)).encode()], list(descriptors.values()))
            process.pid = int(self._connection.recv(32))
        process._child_created = True
        process._close_pipe_fds(*map(call.get, ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")))


@contextlib.contextmanager
def _adopting_orphans():
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before := ctypes.c_int()), 0, 0, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _serve(connection):
    """Returns the request, in the process that has been made for it."""
    while True:
        data, descriptors, _, _ = socket.recv_fds(connection, 1 << 18, 16)
        if not data:
            os._exit(0)
        if _fork_an_orphan():
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        request = Request(**json.loads(data))
        if request.namespaces_of is not None:
            _enter_namespaces(request.namespaces_of)
        if request.preloads_children:
            # Its children need a server that descends from it, and that has none of its later state.
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if os.fork() == 0:
                for descriptor in (*descriptors, ours.detach(), connection.detach()):
                    os.close(descriptor)
                connection = theirs
                continue
            theirs.close()
            PreloadedPython(ours).replace_exec()
        _take_on(request, descriptors, connection)
        return request


def _fork_an_orphan():
    """Returns False in the new process, once the caller has adopted it, and True in this one."""
    adopted, announce = os.pipe()
    if middle := os.fork():
        os.waitpid(middle, 0)
    elif os.fork():
        os._exit(0)
    os.close(announce)
    if not middle:
        os.read(adopted, 1)
    os.close(adopted)
    return bool(middle)


def _enter_namespaces(pid):
    for file in [open(f"/proc/{pid}/ns/{kind}") for kind in ("user", "net", "uts", "mnt")]:  # noqa: SIM115
        with file:
            if _libc.setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")


def _take_on(request, descriptors, connection):
    # /proc shows the memory in which the server got its variables, so the mark has to be written there.
    ctypes.memmove(_libc.getenv(MARK.encode()), request.environment[MARK].encode(), MARK_LENGTH)
    if request.new_session:
        os.setsid()
    with connection:
        connection.send(str(os.getpid()).encode())
    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FREE_DESCRIPTORS) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(spare, request.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request.directory)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy.random"].seed()
    if names_of_caches := getattr(sys.modules.get("datasets.fingerprint"), "fingerprint_rng", None):
        names_of_caches.seed()


def _run(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    sys.path[:0] = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if "TORCHELASTIC_RUN_ID" in os.environ and "SAFELAUNCH_AGENT" not in os.environ:
        # Or torch's own race at exit would now and then abort the run under torchrun that a test compares with.
        atexit.register(runpy.run_path(_GLOO_ADAPTER)["await_idle_threads"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    match arguments[arguments[0] == "-u" :]:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(code, vars(main))
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, os.getcwd())
            sys.modules.pop(module, None)
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *rest]:
            sys.argv = [script, *rest]
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()
    for name in (*_MODULES, *sys.argv[2:]):
        importlib.import_module(name)
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    _run(_serve(socket.socket(fileno=int(sys.argv[1]))).arguments)
