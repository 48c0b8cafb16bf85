"""Finds the engines behind the objects that are to be protected, and gives each its slots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from safelaunch.frameworks import OwnSlots

from ...control import link
from ...control.remarks import remark
from ...slots.base import Slot
from . import engine_adapter as adapter
from .engine_adapter import Engine
from .engine_slots import EngineModuleSlot, EngineOptimizerSlot, EngineProgressSlot


def claim(objects: Mapping[str, Any]) -> OwnSlots:
    """An engine is protected whole, whichever of its parts are named. Raises TypeError for one that cannot be."""
    slots, taken, added = list[Slot](), set[str](), dict[str, Any]()
    named = [value for value in objects.values() if adapter.is_engine(value)]
    for whole in dict.fromkeys((*named, *reversed(adapter.live_engines()))):
        free = {name: value for name, value in objects.items() if name not in taken}
        modules = [name for name, value in free.items() if value is whole or value is whole.module]
        optimizers = [name for name, value in free.items() if _is_optimizer_of(whole, value)]
        if not modules and not optimizers:
            continue
        name = modules[0] if modules else f"{optimizers[0]}.module"
        if (agent := link.current()) is not None and "deepspeed" in agent.welcome.frameworks_off:
            raise TypeError(f"`{name}` is a DeepSpeed engine, and --no-deepspeed was given")
        try:
            engine = Engine(whole)
            slots += _slots(engine, name, optimizers[0] if optimizers else f"{name}.<optimizer>")
        except AttributeError as error:
            raise TypeError(
                f"`{name}` is an engine of DeepSpeed {adapter.version()}, which safelaunch cannot protect: {error}"
            ) from error
        taken.update(modules, optimizers)
        if engine.scheduler is not None and not any(value is engine.scheduler for value in objects.values()):
            added[f"{name}.<scheduler>"] = engine.scheduler
    for name, value in objects.items():
        if name not in taken:
            _refuse_stray(name, value)
    return OwnSlots(slots, taken, added)


def _is_optimizer_of(engine: Any, value: object) -> bool:
    """Whether it is the engine's optimizer, the one inside that, or a wrapper around either."""
    if not (isinstance(value, torch.optim.Optimizer) or adapter.is_own_optimizer(value)):
        return False
    own = engine.optimizer, getattr(engine.optimizer, "optimizer", None), engine.client_optimizer
    return any(part is found for part in own if part is not None for found in (value, vars(value).get("optimizer")))


def _slots(engine: Engine, name: str, optimizer_name: str) -> list[Slot]:
    if (feature := engine.unsupported()) is not None:
        raise TypeError(f"`{name}` is a DeepSpeed engine with {feature}, which safelaunch cannot protect")
    if engine.inner is None:
        return [EngineModuleSlot(name, engine, None)]
    if engine.loader is not None and not adapter.is_resumable(engine.loader):
        remark(f"the loader of `{name}` will start again on a resume; wrap it in ResumableLoader, and protect that")
    engine.progress()  # it fails here if a name has moved
    optimizer = EngineOptimizerSlot(optimizer_name, engine, name)
    return [EngineModuleSlot(name, engine, optimizer), optimizer, EngineProgressSlot(f"{name}.<engine>", engine)]


def _refuse_stray(name: str, value: object) -> None:
    """Saved as ordinary objects, these would come back without their shares of the weights."""
    if adapter.is_loader(value):
        raise TypeError(f"`{name}` is DeepSpeed's loader, which does not know its place; wrap it in ResumableLoader")
    is_part = adapter.is_own_optimizer(value)
    if isinstance(value, torch.nn.Module):
        is_part = any(map(adapter.is_engine, value.modules())) or any(map(adapter.is_partitioned, value.parameters()))
    if is_part:
        raise TypeError(f"`{name}` has state that DeepSpeed manages; protect the engine from deepspeed.initialize")
