"""Every private name of Accelerate's `Accelerator` and of its wrappers around optimizers, and the one patch."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...startup.importhooks import when_imported

_WRAPPED = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders")


def _is_accelerates(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "accelerate"


def is_a(value: Any, *names: str) -> bool:
    """Whether it is of one of these classes. A prepared loader's `__class__` is that of the loader inside."""
    return any(kind.__name__ in names and _is_accelerates(kind) for kind in type(value).__mro__)


def unwrap(value: Any) -> Any:
    """A subclass, such as DeepSpeed's, updates in a way of its own, and is left to the framework that knows it."""
    while (name := _WRAPPED.get(type(value).__name__)) is not None and _is_accelerates(type(value)):
        value = getattr(value, name)
    return value


def accelerators_of(objects: Sequence[Any]) -> list[Any]:
    """Those that have prepared any of these objects, none of which refers to its accelerator."""
    kind = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if kind is None:
        return []
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    owners = {
        id(value): each
        for each in found
        for name in _PREPARED
        for item in getattr(each, name, ())
        for value in (item, unwrap(item))
    }
    # In the objects' order, which is the same in every process.
    return list({id(owner): owner for value in objects if (owner := owners.get(id(value))) is not None}.values())


def is_prepared(value: Any) -> bool:
    return bool(getattr(value, "__dict__", {}).get("_is_accelerate_prepared"))


def lacks(accelerator: Any) -> str | None:
    """A name that `read_state` needs, and that this version does not have."""
    wanted = [(accelerator, name) for name in ("step", "scaler", "_optimizers", "gradient_state")]
    wanted += [(optimizer, "_is_overflow") for optimizer in _optimizers(accelerator)]
    return next((f"{type(owner).__name__}.{name}" for owner, name in wanted if not hasattr(owner, name)), None)


def _optimizers(accelerator: Any) -> list[Any]:
    return [found for found in getattr(accelerator, "_optimizers", ()) if unwrap(found) is not found]


def is_accumulating(accelerator: Any) -> bool:
    return not accelerator.gradient_state.sync_gradients and accelerator.step != 0


def read_state(accelerator: Any, state_of: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        "step": accelerator.step,
        "sync_gradients": accelerator.gradient_state.sync_gradients,
        "skipped": [optimizer._is_overflow for optimizer in _optimizers(accelerator)],
        "scaler": None if accelerator.scaler is None else state_of(accelerator.scaler),
    }


def write_state(accelerator: Any, state: dict[str, Any]) -> None:
    accelerator.step, accelerator.gradient_state.sync_gradients = state["step"], state["sync_gradients"]
    for optimizer, skipped in zip(_optimizers(accelerator), state["skipped"], strict=False):
        optimizer._is_overflow = skipped
    if accelerator.scaler is not None and state["scaler"]:
        accelerator.scaler.load_state_dict(state["scaler"])


@functools.cache
def let_prepare_take_resumable_loaders() -> None:
    """`prepare` returns what it does not recognise as it is, so every rank would train on the same samples."""
    when_imported("accelerate.accelerator", _patch_prepare)


def _patch_prepare(module: Any) -> None:
    from ...data.loader import ResumableLoader, replace_inner

    def taking_wrappers(prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def preparing(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            args += (kwargs.pop("data_loader"),) if "data_loader" in kwargs and not args else ()
            if not any(isinstance(given, ResumableLoader) for given in args):
                return prepare(accelerator, *args, **kwargs)
            inner = [given._loader if isinstance(given, ResumableLoader) else given for given in args]
            result = prepare(accelerator, *inner, **kwargs)
            made = list(result) if isinstance(result, tuple) else [result]
            for number, given in enumerate(args):
                if isinstance(given, ResumableLoader):
                    if made[number] is not given._loader:  # or a second call would shard it again
                        made[number]._is_accelerate_prepared = True
                    made[number] = replace_inner(given, made[number])
            return tuple(made) if isinstance(result, tuple) else made[0]

        return preparing

    # The last is for `accelerator.prepare(handlers.ResumableLoader(...))`, which looks `prepare` up before this runs.
    for name in ("prepare", "prepare_data_loader", "_prepare_one"):
        if hasattr(getattr(module, "Accelerator", None), name):
            setattr(module.Accelerator, name, taking_wrappers(getattr(module.Accelerator, name)))
