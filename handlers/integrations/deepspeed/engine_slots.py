"""The slots of an engine: its module, its inner optimizer with the master weights, and its counters.

A rank's share of a tensor is held as a box of the whole, so shares that happen to be equal are never taken for copies.
The gate is the inner optimizer's pre-step hook. The collectives that find the norm and an overflow come before it, and
a rank that waits in one is clean. The loss scale has moved by then, but it is small state, which the commit has copied.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from safelaunch.checkpoint import plain_key
from safelaunch.messages import FREE, SAME_SIZE
from safelaunch.saved import Saved
from safelaunch.stretches import Stretches

from ...slots.base import StatefulSlot, same_objects
from ...slots.module_slot import ModuleSlot
from ...slots.optimizer_slot import OptimizerSlot
from ...slots.peers import storage_address
from ...state.large import FlatShare, Held
from . import engine_adapter as adapter
from .engine_adapter import Engine, Master


def _share(engine: Engine) -> FlatShare | None:
    return FlatShare(engine.rank, engine.world_size) if engine.stage else None


def _is_alias(master: Master) -> bool:
    """Whether the master is the very memory of its parameters' partitions, as under stage 3 in fp32."""
    first = master.members[0][0]
    return adapter.is_partitioned(first) and storage_address(adapter.partition_of(first)) == storage_address(
        master.tensor
    )


def _arrangement(engine: Engine) -> str:
    return f"ZeRO stage {engine.stage}" + (f" on {engine.world_size} ranks" if engine.stage else "")


class EngineModuleSlot(ModuleSlot):
    """Under stage 3 a parameter is mostly empty, and its partition is held in its place."""

    def __init__(self, name: str, engine: Engine, optimizer: EngineOptimizerSlot | None) -> None:
        super().__init__(name, engine.module)
        self._engine = engine
        self._partitioned = [p for p in self.target.parameters() if adapter.is_partitioned(p)]
        self._partitions: list[torch.Tensor] = []
        self._stretches = json.dumps(self._find_stretches(optimizer)).encode()

    def _find_stretches(self, optimizer: EngineOptimizerSlot | None) -> dict[str, Stretches]:
        """Where an export finds each whole parameter: in its master, if it has one."""
        engine, in_masters = self._engine, dict[int, Stretches]()
        for key, master in optimizer.stored_masters() if optimizer is not None else ():
            for parameter, start in master.members:
                shape = adapter.whole_shape(parameter)
                if adapter.is_partitioned(parameter):
                    length, stride = adapter.partition_of(parameter).numel(), master.tensor.numel()
                    in_masters[id(parameter)] = Stretches(key, shape, start, length, stride)
                else:
                    in_masters[id(parameter)] = Stretches(key, shape, start, parameter.numel())
        found = {}
        for path, parameter in engine.module.named_parameters(remove_duplicate=False):
            if id(parameter) in in_masters:
                found[plain_key(path)] = in_masters[id(parameter)]
            elif adapter.is_partitioned(parameter):
                key, length = f"{self.name}.{plain_key(path)}", adapter.partition_of(parameter).numel()
                found[plain_key(path)] = Stretches(key, adapter.whole_shape(parameter), 0, length * engine.world_size)
        return found

    def tie(self) -> int:
        return SAME_SIZE if self._engine.stage else FREE

    def hold_weight(self, key: str, parameter: torch.Tensor) -> Held:
        if adapter.is_partitioned(parameter):
            return Held(key, adapter.partition_of(parameter), "weight", _share(self._engine))
        return super().hold_weight(key, parameter)

    def _has_other_partitions(self) -> bool:
        return not same_objects(list(map(adapter.partition_of, self._partitioned)), self._partitions)

    def stale(self) -> str | None:
        return self.name if self._has_other_partitions() else super().stale()

    def capture(self) -> Any:
        if self._has_other_partitions():
            self._partitions = list(map(adapter.partition_of, self._partitioned))
            self._scan()
        return *super().capture(), self._stretches, _arrangement(self._engine)

    def misfits(self, saved: Saved) -> list[str]:
        captured, now = saved.shared[self.name], _arrangement(self._engine)
        if (then := captured[6] if len(captured) > 6 else "no DeepSpeed engine") != now:
            return [f"`{self.name}` was saved under {then}, and cannot resume under {now}; export its weights instead"]
        problems = super().misfits(saved)
        if not problems and captured[5] != self._stretches:
            problems.append(f"the engine of `{self.name}` trains other parameters, or lays them out otherwise, now")
        return problems

    def restore(self, saved: Saved) -> None:
        self._engine.drop_gathered()
        super().restore(saved)


class EngineOptimizerSlot(OptimizerSlot):
    """The inner optimizer. Its parameters are the masters, which are in no module and so are saved with it."""

    def __init__(self, name: str, engine: Engine, module: str) -> None:
        self._engine, self.share = engine, _share(engine)
        masters = {id(master.tensor): master for master in engine.masters()}
        known = {f"{module}.{plain_key(key)}": parameter for key, parameter in engine.module.named_parameters()}
        names = {id(parameter): key for key, parameter in known.items()}
        names.update((key, f"a part of {module}") for key, master in masters.items() if _is_alias(master))
        with engine.groups_filled():
            super().__init__(name, engine.inner, names, known)
            self._masters = [masters.get(id(parameter)) for parameter in self._parameters()]

    def stored_masters(self) -> Sequence[tuple[str, Master]]:
        """Those that the checkpoint has under keys of their own."""
        return [(self.loose_key(n), found) for n, found in enumerate(self._masters) if found and not _is_alias(found)]

    def capture(self) -> Any:
        with self._engine.groups_filled():
            return super().capture()

    def comparable(self) -> Any:
        with self._engine.groups_filled():
            return super().comparable()

    def runs_script_code(self) -> bool:
        return False

    def misfits(self, saved: Saved) -> list[str]:
        if saved.resized and self._engine.stage:
            return []  # the module's slot gives the reason
        with self._engine.groups_filled():
            return super().misfits(saved)

    def restore(self, saved: Saved) -> None:
        with self._engine.groups_filled():
            super().restore(saved)
        self._engine.link_state()


class EngineProgressSlot(StatefulSlot):
    def __init__(self, name: str, engine: Engine) -> None:
        super().__init__(name, engine)
        self._passes = engine.passes()

    def state(self) -> Any:
        return self.target.progress()

    def apply(self, state: Any) -> None:
        self.target.set_progress(state)

    def passes(self) -> int:
        return self._passes.count

    def holds_gradients(self) -> bool:
        return self._passes.pending

    def caveat(self) -> str | None:
        return "the engine held gradients of an unfinished step, which are not saved" if self._passes.pending else None
