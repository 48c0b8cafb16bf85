"""The private names of transformers' `Trainer`, and the patches of them. It does not import transformers by itself.

Version 4 has the whole loop in `_inner_training_loop`, and version 5 has split it up. Only what both have is used.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...data import loader_adapter

Undo = Callable[[], None]

METHODS = {
    "loop": "_inner_training_loop",
    "make_loader": "get_train_dataloader",
    "make_evaluation_loader": "get_eval_dataloader",
    "plan": "set_initial_training_values",
    "fetch": "get_batch_samples",
    "chores": "_maybe_log_save_evaluate",
    "evaluate": "_evaluate",
    "save": "_save_checkpoint",
    "log": "log",
    "load_best": "_load_best_model",
}
EVENTS = (
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end"),
    *("on_step_end", "on_epoch_end", "on_train_end"),
)
_LOADS = (
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"),
    *("_load_callback_state", "_load_rng_state"),
)
_GLOBALS = ("skip_first_batches", "deepspeed_load_checkpoint", "TrainerState", "TRAINER_STATE_NAME", "logger")
_LOOP_PARTS = ("_inner_training_loop", "_run_epoch")
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")  # the last only since version 5
_CHORES = ["tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval", "start_time", "learning_rate"]
_LOOP = ["batch_size", "args", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"]
_EMPTY_EPOCH = "There seems not to be a single sample"


def _module() -> Any:
    return sys.modules["transformers.trainer"]


def version() -> str:
    return str(sys.modules["transformers"].__version__)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Route a method or function through `wrapper(original, ...)`."""
    original, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    def undo() -> None:
        if vars(owner).get(name) is call:  # or else the script has put its own over it
            setattr(owner, name, own) if own is not None else delattr(owner, name)

    setattr(owner, name, call)
    return undo


@contextlib.contextmanager
def routed(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrap`, within the block."""
    undo = wrap(owner, name, wrapper)
    try:
        yield
    finally:
        undo()


# What this version has.


def codes_of(kind: type) -> list[Any]:
    functions = (inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value))
    return [function.__code__ for function in functions if hasattr(function, "__code__")]


@functools.cache
def missing() -> tuple[str, ...]:
    """The private names that we rely on, and that this version lacks or no longer uses."""
    module = _module()
    base, handler = module.Trainer, getattr(module, "CallbackHandler", None)
    codes = codes_of(base)
    used = {name for code in codes for name in code.co_names}
    lacking = [name for name in (*METHODS.values(), *_LOADS) if not hasattr(base, name) or name not in used]
    lacking += [name for name in _GLOBALS if not hasattr(module, name) or name not in used]
    lacking += [name for name in EVENTS if not hasattr(handler, name) or name not in used]
    lacking += [] if hasattr(handler, "call_event") else ["call_event"]
    lacking += [
        name for name in (*_SUMS[:2], "current_flos", "_train_batch_size", "load_from_json") if name not in used
    ]
    if "_tr_loss" not in used and not any(c.co_name == METHODS["loop"] and "tr_loss" in c.co_varnames for c in codes):
        lacking.append("_tr_loss")
    for name, wanted in ((METHODS["chores"], _CHORES), (METHODS["loop"], _LOOP)):
        if name not in lacking and list(inspect.signature(getattr(base, name)).parameters)[1:] != wanted:
            lacking.append(f"the arguments of {name}")
    return tuple(lacking)


def has_own_loop(trainer: Any) -> bool:
    """Whether a subclass has replaced the loop, and not just put code around it."""
    for kind in type(trainer).__mro__[: type(trainer).__mro__.index(_module().Trainer)]:
        if any(code.co_name in _LOOP_PARTS and code.co_name not in code.co_names for code in codes_of(kind)):
            return True
    return False


def names_used_by(owner: object) -> set[str]:
    """The global names and attributes in the methods that the script, or another library, has given it."""
    kinds = [kind for kind in type(owner).__mro__ if not is_library_code(kind)]
    return {name for kind in kinds for code in codes_of(kind) for name in code.co_names}


def is_library_code(code: object) -> bool:
    """For a class or a function."""
    return str(getattr(code, "__module__", "")).startswith("transformers.")


def is_called_by_loop() -> bool:
    """For a wrapper: whether Trainer's own code made the call, and not a subclass or a callback."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is not None and frame.f_globals is vars(_module())


# The loop's own state.


def batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def running_loss(trainer: Any) -> torch.Tensor:
    """The tensor that the loop adds its losses to. Call it from within `on_train_begin`."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == METHODS["loop"] and "tr_loss" in frame.f_code.co_varnames:
            local: torch.Tensor = frame.f_locals["tr_loss"]
            return local
        frame = frame.f_back
    kept: torch.Tensor = trainer._tr_loss
    return kept


def sums(trainer: Any) -> dict[str, float]:
    return {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)}


def set_sums(trainer: Any, values: dict[str, float]) -> None:
    vars(trainer).update((name, value) for name, value in values.items() if hasattr(trainer, name))
    if hasattr(trainer, "_initial_num_input_tokens_seen"):  # for the rate, whose clock starts anew
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen


def owes_log(trainer: Any) -> bool:
    return bool(trainer.control.should_log and trainer.state.global_step > trainer._globalstep_last_logged)


def do_chores(trainer: Any, loss: torch.Tensor, epoch: int, ignore_keys: Any, start_time: float) -> None:
    model = trainer.model_wrapped
    trainer._maybe_log_save_evaluate(loss, None, model, None, epoch, ignore_keys, start_time, learning_rate=None)


def read_plan(plan: tuple[Any, ...]) -> tuple[int, int, int]:
    """From what `set_initial_training_values` returns: the epochs, the steps of one, and those of the training."""
    return plan[0], plan[1], plan[-1]


def amend_plan(plan: tuple[Any, ...], epochs: int, steps: int) -> tuple[Any, ...]:
    return epochs, *plan[1:-1], steps


# Its loaders.


def collators(trainer: Any) -> list[Any]:
    """The collator, and those that it wraps. One with a `seed` makes the generator that its first batch would make."""
    outer = trainer.data_collator
    found = [outer, *(value for value in getattr(outer, "__dict__", {}).values() if callable(value))]
    for collator in found:
        is_lazy = any(map(is_library_code, type(collator).__mro__))
        is_lazy = is_lazy and hasattr(collator, "create_rng") and getattr(collator, "generator", ...) is None
        if is_lazy and getattr(collator, "seed", None) and not trainer.args.dataloader_num_workers:
            collator.create_rng()
    return found


def plain_loader(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def evaluation_workers(trainer: Any) -> dict[str, Any]:
    """The evaluation loaders whose persistent workers are running. Starting them has drawn a seed from torch."""
    kept = {key: plain_loader(loader) for key, loader in getattr(trainer, "_eval_dataloaders", {}).items()}
    return {key: loader for key, loader in kept.items() if loader_adapter.has_workers(loader)}


def start_evaluation_workers(trainer: Any, keys: Iterable[str]) -> None:
    data = trainer.eval_dataset
    for key in set(keys) - set(evaluation_workers(trainer)):
        if data is not None and (key in data if isinstance(data, dict) else key == "eval"):
            loader = plain_loader(trainer.get_eval_dataloader(key if isinstance(data, dict) else None))
            if loader_adapter.keeps_workers(loader):
                loader_adapter.start_workers(loader)


# Leading the loop to a place.


def take_over_skipping(skip: Callable[..., Any]) -> Undo:
    return wrap(_module(), "skip_first_batches", skip)


@contextlib.contextmanager
def pretended_checkpoint(trainer: Any, step: Callable[[], int]) -> Iterator[str]:
    """A folder for `resume_from_checkpoint`. The loop loads nothing from it, and starts where `step()` would be.

    The epoch and the batch to start at are local variables, which the loop works out from that step alone.
    """
    module = _module()

    def load_state(original: Any, path: str) -> Any:
        if os.path.dirname(path) != folder:
            return original(path)
        trainer.state.global_step = step()  # the loop has just made this state
        temporary.cleanup()
        return trainer.state

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if given and not any(isinstance(value, str) and value == folder for value in given):
            return original(*args, **kwargs)
        return None

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(temporary := tempfile.TemporaryDirectory(prefix="safelaunch-"))
        with open(os.path.join(folder, module.TRAINER_STATE_NAME), "w"):
            pass
        stack.callback(wrap(module.TrainerState, "load_from_json", load_state))
        stack.callback(wrap(module, "deepspeed_load_checkpoint", load))
        for name in _LOADS:
            stack.callback(wrap(trainer, name, load))
        if hasattr(trainer, "get_resumed_dataloader"):  # which a subclass may have made to skip by itself
            stack.callback(wrap(trainer, "get_resumed_dataloader", lambda _, loader, *args, **kwargs: loader))
        yield folder


def hide_empty_epochs(is_expected: Callable[[], bool]) -> Undo:
    """The loop warns of an epoch in which it got no batch."""

    def passes(record: logging.LogRecord) -> bool:
        return not (str(record.msg).startswith(_EMPTY_EPOCH) and is_expected())

    logger = _module().logger
    logger.addFilter(passes)
    return lambda: logger.removeFilter(passes)


def set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def disarm_jit_checkpoint(trainer: Any) -> bool:
    """Take away the SIGTERM handler of `enable_jit_checkpoint`. False if there is none."""
    for callback in trainer.callback_handler.callbacks:
        manager = getattr(callback, "jit_manager", None)
        if manager is not None and signal.getsignal(signal.SIGTERM) == getattr(manager, "_sigterm_handler", False):
            signal.signal(signal.SIGTERM, getattr(manager, "_original_sigterm_handler", None) or signal.SIG_DFL)
            callback.jit_manager = None
            return True
    return False
