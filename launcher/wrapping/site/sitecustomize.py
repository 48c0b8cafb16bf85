"""Under `safelaunch exec`, makes `torch.distributed.run` start a safelaunch job. The user's own file runs too.

Every Python that the command starts runs this file, also one without safelaunch, so it imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every interpreter down
if TYPE_CHECKING:
    from typing import Any

_TORCHRUN = "torch.distributed.run"
_ORDERS = "SAFELAUNCH_EXEC"
_HERE = os.path.dirname(os.path.abspath(__file__))
_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class _TorchrunFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _TORCHRUN:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _TorchrunLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _TorchrunLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def get_code(self, name: str) -> Any:
        """For `python -m`, which would run a copy of the module that is never imported."""
        return compile(f"from {name} import main; main()", f"<{name}>", "exec")

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if hasattr(module, "run"):
            module.run = _run_job
        else:
            print(
                f"safelaunch: warning: this torch has no {_TORCHRUN}.run, so its jobs are torchrun's", file=sys.stderr
            )


def _run_job(arguments: Any) -> None:
    """The job gets a new interpreter, since the caller has set variables for it that torch reads at import."""
    import json
    import signal
    import subprocess
    import threading

    orders, environment, python = json.loads(_orders), {**os.environ, _ORDERS: _orders}, sys.executable
    if not _has_safelaunch():
        environment.setdefault("PYTHON_EXEC", python)
        python = orders["python"]
    flags = dict(vars(arguments))
    program = [str(word) for word in (flags.pop("training_script"), *flags.pop("training_script_args"))]
    command = [python, "-c", orders["entry"], str(os.getpid()), json.dumps(flags, default=str), *program]
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    job = subprocess.Popen(command, env=environment)
    numbers = [getattr(signal, name) for name in _PASSED_ON if threading.current_thread() is threading.main_thread()]
    handlers = {
        number: signal.signal(number, lambda number, _: job.send_signal(number))
        for number in numbers
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
    }
    try:
        status = job.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if status:
        raise SystemExit(status if status > 0 else 128 - status)


def _has_safelaunch() -> bool:
    import importlib.util

    try:
        return importlib.util.find_spec("safelaunch.launcher.wrapping") is not None
    except ImportError:
        return False


def _run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is under way looks for it


_orders = os.environ.get(_ORDERS, "")
if __name__ == "sitecustomize":
    try:
        _run_the_users_own()
    finally:
        if _orders:
            sys.meta_path.insert(0, _TorchrunFinder())
