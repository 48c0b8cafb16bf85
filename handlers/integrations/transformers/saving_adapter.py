"""The private names of `Trainer`'s own save, and the patches that make it write a draft and publish that."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from safelaunch.messages import RUN_DIR_VARIABLE

from ...control.remarks import remark
from .trainer_adapter import routed
from .whole_checkpoints import OutputFolder

_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")  # each takes the folder
_NAME = re.compile(r"checkpoint-\d+")


def install(module: Any) -> None:
    """Patch the base class in `transformers.trainer`, so that a subclass finds the real folder after its `super()`."""
    names = ("_save_checkpoint", "_get_output_dir", *_WRITERS)
    if missing := [name for name in names if not hasattr(module.Trainer, name)]:
        remark(f"this transformers has no Trainer.{missing[0]}, so a failure may leave a half-written checkpoint-N")
        return
    original = module.Trainer._save_checkpoint

    @functools.wraps(original)
    def save_checkpoint(trainer: Any, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        with _drafting(trainer, trainer._get_output_dir(trial=trial)):
            return original(trainer, model, trial, *args, **kwargs)

    module.Trainer._save_checkpoint = save_checkpoint
    for rotator in (module, sys.modules.get("transformers.trainer_utils")):
        if getattr(rotator, "shutil", None) is shutil:
            vars(rotator)["shutil"] = _RenamingShutil()


def tidy(trainer: Any) -> None:
    if trainer.args.local_process_index == 0:
        OutputFolder(trainer.args.output_dir, _tag()).tidy()


def _tag() -> str:
    return hashlib.sha256(os.fsencode(os.environ.get(RUN_DIR_VARIABLE, ""))).hexdigest()[:8]


class _RenamingShutil:
    """`shutil`, as the modules that rotate checkpoints see it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        folder = Path(path)
        if _NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with contextlib.suppress(OSError):
                return OutputFolder(folder.parent, _tag()).remove(folder.name)
        shutil.rmtree(path, *args, **kwargs)


def of_all_ranks(trainer: Any, value: Any = None) -> list[Any]:
    """Also a barrier. `Trainer`'s save and its last log come after a collective, in `store_flos`, on every rank."""
    values = [value] * trainer.args.world_size
    if len(values) > 1 and dist.is_initialized():
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def _drafting(trainer: Any, run_dir: str) -> Iterator[None]:
    state, name = trainer.state, f"checkpoint-{trainer.state.global_step}"
    final, leads_node = os.path.join(run_dir, name), trainer.args.local_process_index == 0
    tag, possible = _tag(), True
    if leads_node:
        OutputFolder(run_dir, tag).tidy()
        possible = not os.path.islink(final) and OutputFolder(run_dir, tag).can_rename()
    answers = of_all_ranks(trainer, (tag, possible))
    if not all(possible for _, possible in answers):
        yield
        return
    folder = OutputFolder(run_dir, answers[0][0])  # nodes may spell the run directory differently

    def drafted(path: Any) -> Any:
        inside = isinstance(path, str) and (path == final or path.startswith(final + os.sep))
        return str(folder.draft(name)) + path.removeprefix(final) if inside else path

    def write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(state, "best_global_step", None) == state.global_step:  # `Trainer` looks whether the folder exists
            state.best_model_checkpoint = final
        return original(*map(drafted, args), **{key: drafted(value) for key, value in kwargs.items()})

    def write_last(original: Callable[..., Any], path: Any) -> None:
        original(drafted(path))
        if path == os.path.join(final, "trainer_state.json"):  # next, `Trainer` pushes the folder and rotates
            publish()

    @functools.cache
    def publish() -> None:
        patches.close()
        of_all_ranks(trainer)
        if leads_node:
            folder.publish(name)
        of_all_ranks(trainer)

    with contextlib.ExitStack() as patches:
        for writer in _WRITERS:
            patches.enter_context(routed(trainer, writer, write))
        patches.enter_context(routed(state, "save_to_json", write_last))
        yield
        publish()
