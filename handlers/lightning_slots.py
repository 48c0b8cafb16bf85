"""The slots for what a Lightning fit has besides its model and optimizers."""

from __future__ import annotations

import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from safelaunch.saved import Saved

from . import lightning_adapter as adapter
from .accumulators import Accumulator
from .large import is_large
from .link import remark
from .loader import ResumableLoader
from .passes import Pass, Passes, passes_over
from .slots import Slot, StatefulSlot
from .torch_adapter import collectives_entered, local_optimizer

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


_requires_grad, _training = operator.attrgetter("requires_grad"), operator.attrgetter("training")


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
        self._savers = [callback for callback in plain if overrides(callback, "on_save_checkpoint")]
        self._loaders = [callback for callback in plain if overrides(callback, "on_load_checkpoint")]
        self._hooked = bool(self._savers) or overrides(self._model, "on_save_checkpoint")
        self._added: dict[str, Any] = {}
        self._slow_calls = 0
        self._next_call = 0.0
        self.stale = False
        self.lazy: dict[str, Callable[[], Any]] = {}  # the dear entries, for the load hooks

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {"callbacks": {key: found for key, c in self._callbacks.items() if (found := c.state_dict())}}
        for owner in (trainer.precision_plugin, trainer.datamodule):
            if owner is not None and (found := owner.state_dict()):
                state[type(owner).__qualname__] = found
        if not self._hooked:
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
        for callback in self._savers:
            callback.on_save_checkpoint(trainer, self._model, checkpoint)
        self._model.on_save_checkpoint(checkpoint)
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
        checkpoint = LazyCheckpoint({**constants, **state}, dict(self.lazy))
        self._model.on_load_checkpoint(checkpoint)
        for owner in (trainer.precision_plugin, trainer.datamodule):
            if owner is not None and type(owner).__qualname__ in state:
                owner.load_state_dict(state[type(owner).__qualname__])
        for callback in self._loaders:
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

    def restore_early(self, saved: Saved) -> None:
        self.target.lazy = _dear_entries(saved)
        self.apply(self.saved_state(saved, saved.shared[self.name]))

    def reapply(self, saved: Saved) -> None:
        """Only if the hooks that start an epoch may have changed something: a load hook may mind running twice."""
        if self.capture() != saved.shared[self.name] or self.large:
            self.restore_early(saved)

    def caveat(self) -> str | None:
        return "the state from on_save_checkpoint is that of an earlier step" if self.target.stale else None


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


class Schedulers:
    """The list is read anew each time, since StochasticWeightAveraging replaces its scheduler halfway."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> list[Any]:
        return [config.scheduler.state_dict() for config in self._trainer.lr_scheduler_configs]

    def load_state_dict(self, states: list[Any]) -> None:
        for config, state in zip(self._trainer.lr_scheduler_configs, states, strict=False):
            config.scheduler.load_state_dict(state)


class Progress:
    """The loops' counters, the logged metrics, and all else of the trainer's that decides what happens next."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.loops = adapter.Loops(trainer)
        self.phase = "epoch"  # what was last finished: "batch", "validation", "epoch" or "fit"
        self.batch_in_progress = False
        self.caveats: set[str] = set()
        self.before_epoch_start = True
        self._version = adapter.version(trainer)
        self._metrics = adapter.torchmetrics_of(trainer.lightning_module)
        self._savers = {c.state_key: c for c in trainer.callbacks if hasattr(c, "best_model_path")}
        self._model = model = trainer.lightning_module
        self._parameters, self._modules = list(model.parameters()), list(model.modules())
        self._lists = [name for name, value in vars(model).items() if type(value) is list and not value]
        self._accumulators: dict[str, Accumulator] = defaultdict(Accumulator)

    def state_dict(self) -> dict[str, Any]:
        self.caveats = set()
        return {
            "lists": {name: self._capture_list(name, getattr(self._model, name, None)) for name in self._lists},
            # Fine-tuning thaws layers once, in a hook that a resume does not run again.
            "modes": (bytes(map(_requires_grad, self._parameters)), bytes(map(_training, self._modules))),
            "version": self._version,
            "phase": self.phase,
            "epoch": self._trainer.current_epoch,
            "counters": self.loops.counters(self.batch_in_progress),
            "extras": self.loops.extras(),
            "should_stop": self._trainer.should_stop,
            "logged": adapter.logged_values(self._trainer),
            "metrics": dict(self._metric_states()),
            "savers": {key: adapter.checkpoint_fields(saver) for key, saver in self._savers.items()},
        }

    def _capture_list(self, name: str, values: object) -> list[bytes] | None:
        if not isinstance(values, list):
            return None
        items = self._accumulators[name].capture(values)
        if not self._accumulators[name].whole:
            self.caveats.add(f"the list `{name}` is too large to copy at every step, so only its head is kept")
        return items

    def _metric_states(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, metric in self._metrics.items():
            if (state := adapter.metric_state(metric)) is None:
                continue
            if any(isinstance(value, torch.Tensor) and is_large(value) for value in state.values()):
                self.caveats.add(f"the metric `{name}` is too large to copy at every step, and restarts in mid-epoch")
            else:
                lists = {k: self._capture_list(f"{name}.{k}", v) for k, v in state.items() if isinstance(v, list)}
                yield name, {**state, **lists}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.phase = state["phase"]
        self.loops.set_counters(state["counters"], self.before_epoch_start and self.phase in ("batch", "validation"))
        self._trainer.should_stop = state["should_stop"]
        for key, saver in self._savers.items():
            vars(saver).update(state["savers"].get(key, {}))
        for name, metric in self._metrics.items():
            if name in state["metrics"]:
                found = state["metrics"][name]
                vars(metric).update({k: Accumulator.restore(v) if isinstance(v, list) else v for k, v in found.items()})
        if not self.before_epoch_start or self.phase == "fit":
            self._load_model_attributes(state)
        adapter.set_logged_values(self._trainer, state["logged"])
        self.extras = state["extras"]

    def _load_model_attributes(self, state: dict[str, Any]) -> None:
        for name, items in state["lists"].items():
            if isinstance(present := getattr(self._model, name, None), list) and items is not None:
                present[:] = Accumulator.restore(items)
        thawed, training = state["modes"]
        if (len(thawed), len(training)) == (len(self._parameters), len(self._modules)):
            for parameter, flag in zip(self._parameters, thawed, strict=True):
                parameter.requires_grad_(bool(flag))
            for module, flag in zip(self._modules, training, strict=True):
                module.training = bool(flag)


class ProgressSlot(StatefulSlot):
    note: str | None = None

    def caveat(self) -> str | None:
        return "\n".join(filter(None, (self.note, *sorted(self.target.caveats)))) or None


class _StandIn:
    def __init__(self, slot: TrainDataSlot, number: int, loader: Any) -> None:
        self._slot, self._number, self._loader = slot, number, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._slot.open(self._number, self._loader)


class TrainDataSlot(Slot):
    """The position of each training loader. Lightning sets the epoch, and says when one ends."""

    kind = "train data"

    def __init__(self, name: str, trainer: Any, seed_batches: bool) -> None:
        super().__init__(name)
        self.mid_epoch = False
        self.drawn_anew = False  # a reloaded loader was made with random numbers
        self.replaying: set[int] = set()
        self._trainer, self._seed_batches = trainer, seed_batches
        self._passes: dict[int, Passes] = {}
        self._at: dict[int, Pass] = {}
        self._unplaceable: set[str] = set()

    def stand_ins(self, loaders: list[Any]) -> list[Any]:
        result = []
        for number, loader in enumerate(loaders):
            seeded = self._seed_batches
            if isinstance(loader, ResumableLoader):
                inner = loader._tracker.passes
                loader, seeded = inner.loader, inner.seed_batches
            if not isinstance(loader, DataLoader) or not _has_length(loader):
                self._unplaceable.add(type(getattr(loader, "dataset", loader)).__name__)
                remark(self._unplaceable_text())
                result.append(loader)
                continue
            if number not in self._passes:
                self._passes[number], self._at[number] = passes_over(loader, seeded), Pass(0)
            elif self._passes[number].loader is not loader:
                self._passes[number].adopt(loader)
            result.append(_StandIn(self, number, loader))
        return result

    def _unplaceable_text(self) -> str:
        return (
            f"the training data ({', '.join(sorted(self._unplaceable))}) is no DataLoader with a length, so it cannot "
            "be positioned: a resumed epoch reads it from its start, and sees those batches twice"
        )

    def open(self, number: int, loader: Any) -> Iterator[Any]:
        passes, replay = self._passes[number], number in self.replaying
        self.replaying.discard(number)
        this = self._at[number] = self._at[number].again() if replay else Pass(self._trainer.current_epoch)
        return passes.open(this, replay=replay)

    def batches_done(self) -> int | None:
        """Where the epoch stands if it has been dealt out again to another number of ranks."""
        return next((at.taken for at in self._at.values() if at.deal is not None), None)

    def caveat(self) -> str | None:
        if self._unplaceable and self.mid_epoch:
            return self._unplaceable_text()
        if self.drawn_anew and self.mid_epoch:
            return "train_dataloader() draws random numbers at each reload, so a resumed epoch may get other data"
        caveats = (passes.caveat("train_dataloader") for passes in self._passes.values())
        caveat = next(filter(None, caveats), None)
        if caveat is not None:
            remark(f"{caveat}; after a resume the rest of the epoch gets other random numbers")
        persistent = any(passes.loader.persistent_workers for passes in self._passes.values())
        return caveat if self.mid_epoch or persistent else None

    def capture(self) -> Any:
        return self.mid_epoch, {number: passes.capture(self._at[number]) for number, passes in self._passes.items()}

    def capture_own(self) -> Any:
        return {number: passes.capture_own(self._at[number]) for number, passes in self._passes.items()}

    def position(self, saved: Saved) -> None:
        """Once Lightning has made its loaders."""
        (self.mid_epoch, shared), own = saved.shared[self.name], saved.own.get(self.name, {})
        for number in self._passes.keys() & shared.keys():
            state = shared[number] if self.mid_epoch else (*shared[number][:2], True, *shared[number][3:])
            self._at[number] = self._passes[number].restore("train_dataloader", state, own.get(number), saved.resized)
        self.replaying = set(self._passes.keys() & shared.keys()) if self.mid_epoch else set()

    def reapply(self, saved: Saved) -> None:
        for number, own in saved.own.get(self.name, {}).items():
            if number in self._passes:
                self._passes[number].reapply(own)


def _has_length(loader: Any) -> bool:
    """Without one, Lightning reads a batch ahead to learn where the epoch ends."""
    try:
        return math.isfinite(len(loader))
    except (TypeError, NotImplementedError):
        return False
