"""A worker's part in `safelaunch drill`: note the state after each step, plant the faults, and end the run."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from safelaunch import drill
from safelaunch.drill import Part, Step
from safelaunch.frameworks import frameworks

from ..startup.importhooks import when_imported
from ..torch_adapter import on_optimizer_step

if TYPE_CHECKING:
    from ..slots.base import Slot

# Optimizer steps with no commit, after which the script is taken to protect nothing.
_UNPROTECTED_STEPS = 1000
# How long a rank that is done waits before it takes another step, which a rank that is behind may need it for.
_PATIENCE_SECONDS = 10.0


class Rehearsal:
    """Follows one worker through a drill. `agent_pid` is the launcher's: our agent's or, if `stock`, torchrun's."""

    def __init__(self, orders: drill.Orders, rank: int, world_size: int, agent_pid: int, stock: bool = False) -> None:
        self._orders, self._rank, self._world_size, self._agent_pid = orders, rank, world_size, agent_pid
        self._stock, self._pid = stock, os.getpid()
        self._call = -1
        self._in_fit = self._by_hand = self._done = self._struck = False
        self._committed: Step | None = None  # in this process and call
        self._steps: set[Step] = set()
        self._batches = self._uncommitted = 0
        self._strays: list[Any] = []
        self._hooks: list[Any] = []
        self._names: dict[int, str] = {}  # of the protected modules, by id
        # What has happened since the last step.
        self._inputs: dict[str, dict[str, Part]] = {}
        self._evaluations = 0
        self._backward = False
        self._fit_epoch: tuple[int, int | None] = (0, None)  # its number, and its length in steps

        self._marker(f"done-{rank}").unlink(missing_ok=True)  # an earlier attempt's
        self._note("start")
        on_optimizer_step(self._count_update)
        when_imported("torch", self._watch_backward)
        for framework in frameworks():
            framework.rehearse()
        atexit.register(self._mark_done)

    def _marker(self, name: str) -> Path:
        return Path(self._orders.directory, name)

    def _note(self, event: str, step: int = 0, **fields: Any) -> None:
        if not self._done:
            fields = {"time": time.monotonic(), "call": max(0, self._call), "fit": self._in_fit, **fields}
            drill.append(self._orders.directory, drill.Entry(event, rank=self._rank, step=step, **fields))

    # What the guard calls.

    def protected(self, slots: Sequence[Slot], first: int, step: int, call: int = 0) -> None:
        """`call` is the run's number for this call, which is ahead of our count if the script has skipped some."""
        from . import fingerprints

        now = time.monotonic()
        self.finish()
        self._call = max(self._call, call)
        self._watch_modules(slots)
        if not self._stock and step != first:
            self._note("protected", step, time=now, parts=fingerprints.take(slots))

    def finish(self) -> None:
        """A call of `protect` begins, which ends the one before it. A fit has been counted already."""
        if not self._in_fit:
            self._by_hand = True
            self._next_call()

    def committed(self, slots: Sequence[Slot], step: int, by_hand: bool) -> None:
        from . import fingerprints

        now = time.monotonic()
        fields: dict[str, Any] = {}
        if self._committed is None:
            fields = self._survey(slots, by_hand)
            self._watch_modules(slots)
        take = fingerprints.take_without_guard if self._stock else fingerprints.take
        places = [slot.comparable() for slot in slots if slot.kind == "loader"]
        epoch = sum(place["epoch"] for place in places) if places else None
        self._note(
            "step",
            step,
            time=now,
            parts=take(slots, self._strays) | self._take_inputs(),
            regroups=self._world_size > 2 and fingerprints.regroups_gradients(slots),
            epoch=epoch if by_hand else self._fit_epoch[0],
            evaluations=self._evaluations,
            backward=self._backward,
            **fields,
        )
        self._end_step(step)

    # What a framework's integration calls.

    def fit_began(self, seeds_batches: bool = False) -> bool:
        """Whether the fit is a call. One that is inside another, or follows the script's `protect`, is not."""
        if self._by_hand or self._in_fit:
            return False
        self._in_fit = True
        self._next_call(seeds_batches)
        return True

    def fit_ended(self) -> None:
        self._in_fit = False

    def validated(self) -> None:
        self._evaluations += 1

    def fit_stepped(self, step: int, parts: dict[str, Part], epoch: int, epoch_steps: int | None) -> None:
        """Note a step of a fit. Under the agent, the step's commit follows."""
        self._fit_epoch, self._batches = (epoch, epoch_steps), self._batches + 1
        self._note("batch", step, parts=parts)
        if self._stock:
            self._end_step(step)
        elif self._batches > self._orders.steps:  # the fit is not protected, or a commit would have ended the run
            self._stop()

    # Following the script.

    def _next_call(self, seeds_batches: bool = False) -> None:
        from . import fingerprints

        self._call, self._committed, self._strays, self._inputs = self._call + 1, None, [], {}
        while self._hooks:
            self._hooks.pop().remove()
        self._note("call", parts=fingerprints.of_generators(), seeds_batches=seeds_batches)

    def _survey(self, slots: Sequence[Slot], by_hand: bool) -> dict[str, Any]:
        """Look for unprotected state. Only in the first call: later, an earlier call's objects would be found."""
        from . import fingerprints

        first_by_hand = by_hand and not self._call
        self._strays = fingerprints.strays(slots) if first_by_hand else []
        if self._stock or self._orders.faults:  # the drill plans and advises by the agent's undisturbed run
            return {}
        names = [f"a {type(stray).__name__}" for stray in self._strays if stray.state_dict()]
        return {
            "unprotected": (*names, *[drill.BARE_LOADER] * (first_by_hand and fingerprints.lacks_loader(slots))),
            "loader_workers": fingerprints.has_loader_workers(),
            "epoch_steps": _epoch_steps(slots) if by_hand else self._fit_epoch[1],
        }

    def _watch_modules(self, slots: Sequence[Slot]) -> None:
        from . import fingerprints

        if self._hooks or self._in_fit:
            return
        modules: list[Any] = [slot for slot in slots if fingerprints.is_module(slot)]
        self._names = {id(slot.target): slot.name for slot in modules}
        for slot in modules:
            with contextlib.suppress(RuntimeError):  # TorchScript takes no hooks
                self._hooks.append(slot.target.register_forward_pre_hook(_before_forward, with_kwargs=True))

    def forward_begins(self, module: Any, inputs: object) -> None:
        """Note a module's inputs. The step's last pass counts: its first may be one that every start makes."""
        import torch

        from . import fingerprints

        if (name := self._names.get(id(module))) is None:  # a copy of a protected module has its hooks too
            return
        if torch.is_grad_enabled():
            with contextlib.suppress(RuntimeError):  # under `vmap` and the like, a tensor has no memory to read
                self._inputs[name] = fingerprints.of_inputs(name, inputs)
        self._evaluations += not (torch.is_grad_enabled() and module.training)

    def _take_inputs(self) -> dict[str, Part]:
        return {path: part for parts in self._inputs.values() for path, part in parts.items()}

    def _watch_backward(self, torch: Any) -> None:
        original = torch.autograd.backward

        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                self._backward = True
                self._strike_if_due(mid_step=True)
            return original(*args, **kwargs)

        torch.autograd.backward = backward

    def _count_update(self) -> None:
        self._uncommitted += 1
        if self._uncommitted > _UNPROTECTED_STEPS:
            self._note("unprotected")
            self._note("imports", parts=_imports())
            self._end(signal.SIGKILL)

    def _end_step(self, step: int) -> None:
        self._committed = Step(self._call, step)
        self._steps.add(self._committed)
        self._inputs, self._evaluations, self._backward, self._uncommitted = {}, 0, False, 0
        orders = self._orders
        if len(self._steps) >= orders.steps or (orders.last is not None and self._committed >= orders.last):
            self._stop()
        else:
            self._strike_if_due(mid_step=False)

    # Faults, and the end of the run.

    def _strike_if_due(self, mid_step: bool) -> None:
        if self._rank != self._world_size - 1 or self._committed is None or self._done:
            return
        for number, fault in enumerate(self._orders.faults):
            if not (struck := self._marker(f"struck-{number}")).exists():
                if fault.mid_step == mid_step and self._committed >= fault.after:
                    struck.touch()
                    self._struck = True
                    self._note("fault", self._committed.number)
                    self._strike(fault.kind)
                return

    def _strike(self, fault: str) -> NoReturn:
        if fault == "exception":
            raise DrillError("safelaunch drill planted this")
        if fault == "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if fault == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        self._end(signal.SIGTERM if fault == "sigterm" else 0)

    def _mark_done(self) -> None:
        if os.getpid() == self._pid and not self._done and not self._struck:
            self._note("imports", parts=_imports())
            self._done = True
            self._marker(f"done-{self._rank}").touch()

    def _stop(self) -> None:
        """Mark this rank as done. The last rank to get here ends the run."""
        self._mark_done()
        if len(list(Path(self._orders.directory).glob("done-*"))) == self._world_size:
            self._end(signal.SIGKILL)
        time.sleep(_PATIENCE_SECONDS)

    def _end(self, number: int) -> NoReturn:
        """Send the launcher this signal, if any, and wait to be killed."""
        with contextlib.suppress(ProcessLookupError):  # another rank was quicker
            os.kill(self._agent_pid, number)
        while True:
            threading.Event().wait()


class DrillError(RuntimeError):
    pass


def _before_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A function, and no method, so that the script can still copy and pickle its module."""
    import torch

    if not torch.compiler.is_dynamo_compiling() and current is not None:
        current.forward_begins(module, {**{str(number): value for number, value in enumerate(args)}, **kwargs})


def _epoch_steps(slots: Sequence[Slot]) -> int | None:
    """An estimate of the steps in the longest loader's epoch, made in a call's first step."""
    from ..data.loader import ResumableLoader
    from . import fingerprints

    batches = [slot.comparable()["batches"] for slot in slots if slot.kind == "loader"]
    lengths = []
    for loader in fingerprints.live_objects(ResumableLoader):
        with contextlib.suppress(TypeError, NotImplementedError):
            lengths.append(len(loader))
    return math.ceil(max(lengths) / max(batches)) if lengths and any(batches) else None


def _imports() -> dict[str, Part]:
    """The file of each top-level module. Its dictionary does not set off a lazy module's `__getattr__`."""
    modules = ((name, module) for name, module in list(sys.modules.items()) if "." not in name and name[0] != "_")
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in modules)
    return {name: Part(drill.IMPORTS, os.path.realpath(file)) for name, file in files if isinstance(file, str)}


current: Rehearsal | None = None


def begin(agent_pid: Callable[[], int], rank: int, world_size: int) -> None:
    """Does nothing outside a drill."""
    global current
    if (orders := drill.Orders.given()) is not None:
        current = Rehearsal(orders, rank, world_size, agent_pid())


def begin_under_torchrun(torchrun_pid: int) -> None:
    """Give this worker of stock torchrun the seeds that the agent's would have, and follow it."""
    from safelaunch.seeds import derive_seed

    from ..startup.seeding import seed_generators

    global current
    if (orders := drill.Orders.given()) is not None:
        rank = int(os.environ["RANK"])
        if orders.seeded:
            seed_generators(derive_seed(orders.seed, rank))
        current = Rehearsal(orders, rank, int(os.environ["WORLD_SIZE"]), torchrun_pid, stock=True)


def protected_without_agent(slots: Sequence[Slot]) -> None:
    """`protect` has been called under another launcher."""
    if current is not None:
        current.protected(slots, 0, 0)
