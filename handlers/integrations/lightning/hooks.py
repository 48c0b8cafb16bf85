"""The state of a Lightning fit that only its checkpoint hooks can give."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from safelaunch.saved import Saved

from ...control.groups_adapter import collectives_entered
from ...control.remarks import remark
from ...slots.base import StatefulSlot
from ...state import late
from ...torch_adapter import local_optimizer
from . import lightning_adapter as adapter
from .hook_effects import only_fills_checkpoint
from .hooked_attributes import HOOKED_ATTRIBUTES, HookedAttributes

# The entries of a checkpoint that we keep elsewhere, or that are Lightning's to fill in.
_STANDARD = (
    "epoch",
    "global_step",
    "pytorch-lightning_version",
    "state_dict",
    "loops",
    "optimizer_states",
    "lr_schedulers",
)
# `on_save_checkpoint` hooks that take longer than this, twice running, are called only for 1% of the time.
SLOW_HOOK_SECONDS = 0.05


class LazyCheckpoint(dict[str, Any]):
    """What the checkpoint hooks are handed. The dear entries are made only if a hook asks for them."""

    def __init__(self, entries: dict[str, Any], lazy: dict[str, Callable[[], Any]]) -> None:
        super().__init__(entries)
        self._lazy = lazy

    def __missing__(self, key: str) -> Any:
        self[key] = self._lazy.pop(key)()
        return self[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._lazy

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


class Hooks:
    """The state of callbacks, the datamodule and the precision plugin, and what `on_save_checkpoint` hooks add."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._model = trainer, trainer.lightning_module
        # WeightAveraging's hooks would copy the whole average, which has a slot of its own.
        plain = [callback for callback in trainer.callbacks if adapter.averaged_model(callback) is None]
        self._callbacks = {c.state_key: c for c in trainer.callbacks if overrides(c, "state_dict")}
        hooked = [owner for owner in (*plain, self._model) if overrides(owner, "on_save_checkpoint")]
        self._savers = [owner for owner in hooked if only_fills_checkpoint(owner, "on_save_checkpoint")]
        self.attributes = HookedAttributes(trainer, [owner for owner in hooked if owner not in self._savers])
        self._loaders = [owner for owner in (self._model, *plain) if overrides(owner, "on_load_checkpoint")]
        self.saver_keys = {callback.state_key for callback in trainer.checkpoint_callbacks}
        self._added: dict[str, Any] = {}
        self._slow_calls = 0
        self._next_call = 0.0
        self.stale = False
        self._saved_entries: dict[str, Callable[[], Any]] = {}

    def offer(self, entries: dict[str, Callable[[], Any]]) -> None:
        """The load hooks may ask for these entries of the checkpoint that is about to be loaded."""
        self._saved_entries = entries

    def announce(self) -> None:
        for owner in self._savers:
            remark(
                f"{type(owner).__name__}.on_save_checkpoint only fills in the checkpoint, so safelaunch calls it after "
                "every step, and a resume gets its state through on_load_checkpoint"
            )
        self.attributes.announce()

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {"callbacks": {key: found for key, c in self._callbacks.items() if (found := c.state_dict())}}
        for owner in (trainer.precision_plugin, trainer.datamodule):
            # Save hooks see these entries, and must get real numbers.
            scaler = None if self._savers else adapter.scaler_behind(owner)
            if owner is not None and (found := owner.state_dict() if scaler is None else late.state_of(scaler)):
                state[type(owner).__qualname__] = found
        if self.attributes.owners:
            state[HOOKED_ATTRIBUTES] = self.attributes.state_dict()
        if not self._savers:
            return state
        began, collectives = time.monotonic(), collectives_entered()
        self.stale = began < self._next_call
        if not self.stale:
            try:
                self._added = self._ask_hooks(state)
            except Exception as error:  # it may count on what exists only when Lightning itself saves
                self.stale = True
                if trainer.global_step:
                    remark(
                        f"on_save_checkpoint raised {type(error).__name__} between saves; a resume may lack its state"
                    )
            self._pace(began, collectives_entered() != collectives)
        return {**self._added, **state} if self.stale else self._added

    def _ask_hooks(self, state: dict[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        entries = {"epoch": trainer.current_epoch, "global_step": trainer.global_step, **state}
        lazy: dict[str, Callable[[], Any]] = {
            "state_dict": self._model.state_dict,
            "optimizer_states": lambda: [local_optimizer(optimizer).state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": lambda: [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "loops": lambda: {"fit_loop": trainer.fit_loop.state_dict()},
            "pytorch-lightning_version": lambda: adapter.version(trainer),
            "hyper_parameters": lambda: dict(self._model.hparams),
        }
        checkpoint = LazyCheckpoint(entries, lazy)
        for owner in self._savers:
            adapter.call_checkpoint_hook(trainer, owner, "on_save_checkpoint", checkpoint)
        return {key: value for key, value in checkpoint.items() if key not in (*_STANDARD, "hyper_parameters")}

    def _pace(self, began: float, used_collective: bool) -> None:
        seconds = time.monotonic() - began
        self._slow_calls = self._slow_calls + 1 if seconds > SLOW_HOOK_SECONDS else 0
        # Ranks would not agree on when to skip, and a collective must be entered by all or none.
        if self._slow_calls >= 2 and not used_collective:
            self._next_call = began + 100 * seconds
            remark("on_save_checkpoint is too slow to call at every step, so a resume may get an older state from it")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        constants = {key: value for key, value in adapter.constants(trainer).items() if key != "loops"}
        checkpoint = LazyCheckpoint({**constants, **state}, dict(self._saved_entries))
        # An owner whose hook was not called has no entries to load. The first release called every hook.
        uncalled = self.attributes.owners if HOOKED_ATTRIBUTES in state else []
        self.attributes.load_state_dict(state.get(HOOKED_ATTRIBUTES, {}))
        loaders = [owner for owner in self._loaders if owner not in uncalled]
        if self._model in loaders:
            self._model.on_load_checkpoint(checkpoint)
        for owner in (trainer.precision_plugin, trainer.datamodule):
            if owner is not None and type(owner).__qualname__ in state:
                owner.load_state_dict(state[type(owner).__qualname__])
        for callback in (owner for owner in loaders if owner is not self._model):
            callback.on_load_checkpoint(trainer, self._model, checkpoint)
        for key, callback in self._callbacks.items():
            if key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])


def overrides(instance: Any, method: str) -> bool:
    owner = next(kind for kind in type(instance).__mro__ if method in vars(kind))
    return method in vars(instance) or not owner.__module__.endswith((".callbacks.callback", ".core.hooks"))


class HooksSlot(StatefulSlot):
    """Loaded early, where Lightning would load it, since hooks may shape the model and the optimizers."""

    def restore(self, saved: Saved) -> None:
        pass

    def comparable(self) -> Any:
        """The state less that of checkpoint callbacks, which names files in a folder that differs in every run."""
        state, savers = self.state(), self.target.saver_keys
        return {**state, "callbacks": {key: found for key, found in state["callbacks"].items() if key not in savers}}

    def restore_early(self, saved: Saved) -> None:
        self.target.offer(_dear_entries(saved))
        self.apply(self.saved_state(saved, saved.shared[self.name]))

    def reapply(self, saved: Saved) -> None:
        """Load again only if the hooks that start an epoch may have changed something: a load hook may mind."""
        then = saved.shared[self.name]
        if (self.capture() != then and late.as_committed(self.capture) != then) or self.large:
            self.restore_early(saved)

    def caveat(self) -> str | None:
        if self.target.stale:
            return "the state from on_save_checkpoint is that of an earlier step"
        caveat: str | None = self.target.attributes.caveat()
        return caveat


def _dear_entries(saved: Saved) -> dict[str, Callable[[], Any]]:
    def all_of(prefix: str) -> list[Any]:
        return [saved.host_state(name) for name in saved.kinds if name.startswith(prefix)]

    return {
        "epoch": lambda: saved.host_state("trainer")["epoch"],
        "global_step": lambda: saved.reader.manifest.step,
        "pytorch-lightning_version": lambda: saved.host_state("trainer")["version"],
        "state_dict": lambda: saved.host_state("model", as_named=True),
        "optimizer_states": lambda: all_of("optimizers."),
        "lr_schedulers": lambda: saved.host_state("schedulers"),
        "loops": lambda: {"fit_loop": saved.host_state("trainer")["counters"]},
    }
