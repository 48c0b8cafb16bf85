"""The private names of DeepSpeed's engine and optimizers, and the patches of them. It never imports DeepSpeed."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from safelaunch.frameworks import Unwrapped

from . import kernel_adapter

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps", "_step_applied", "_global_grad_norm")
_BOUNDARY = "_is_gradient_accumulation_boundary"
_OUTCOME = ("overflow", "_global_grad_norm")
_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_STAGE_3, _NO_TRAINING = "DeepSpeedZeroOptimizer_Stage3", ("NoneType", "DeepSpeedZeRoOffload", "DummyOptim")


class Master(NamedTuple):
    """What the inner optimizer updates in place of some parameters: their flat copy, or this rank's share of it."""

    tensor: torch.Tensor
    members: Sequence[tuple[torch.Tensor, int]]  # each with its offset: in the share under stage 3, else in the whole


def _classes(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("deepspeed.")]


def live_engines() -> list[Any]:
    """Neither a module nor an optimizer knows its engine."""
    if getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None) is None:  # no engine starts without this backend
        return []
    kinds = [sys.modules["deepspeed"].DeepSpeedEngine]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if is_engine(found) and "training_dataloader" in vars(found)]


def version() -> str:
    return str(sys.modules["deepspeed"].__version__)


def is_engine(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def is_own_optimizer(value: object) -> bool:
    return "DeepSpeedOptimizer" in _classes(value)


def is_loader(value: object) -> bool:
    return "DeepSpeedDataLoader" in _classes(value)


def is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def partition_of(parameter: Any) -> torch.Tensor:
    partition: torch.Tensor = parameter.ds_tensor
    return partition


def whole_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def unwrap_loader(loader: Any) -> Unwrapped | None:
    """DeepSpeed's loader makes a new `DataLoader` for each epoch. One with the same arguments serves for all."""
    if not is_loader(loader) or loader.curriculum_learning_enabled:
        return None
    if "_safelaunch" not in vars(loader):
        loader._safelaunch = DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=loader.data_sampler,
            num_workers=loader.num_local_io_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            drop_last=loader.dataloader_drop_last,
        )

    def deliver(batch: Any) -> Any:
        if loader.tput_timer:
            loader.tput_timer.start()
        return batch

    return Unwrapped(loader._safelaunch, deliver)


def is_resumable(loader: Any) -> bool:
    return "_safelaunch" in vars(loader)


class PassCount:
    """Counts an engine's backward passes and updates. ZeRO takes the gradients away, so no parameter shows them."""

    def __init__(self, engine: Any) -> None:
        self.count = 0
        self.pending = False  # whether gradients wait for an update
        for name, pending in (("_backward_epilogue", True), ("_take_model_step", False)):
            setattr(engine, name, self._counting(getattr(engine, name), pending))

    def _counting(self, original: Callable[..., Any], pending: bool) -> Callable[..., Any]:
        @functools.wraps(original)
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.count, self.pending = self.count + 1, pending
            return result

        return counted


class Engine:
    """An engine, in terms that are the same for all of its optimizers."""

    def __init__(self, engine: Any) -> None:
        self.whole = engine
        self.module: torch.nn.Module = engine.module
        self.optimizer, self.scheduler, self.loader = engine.optimizer, engine.lr_scheduler, engine.training_dataloader
        self.stage = int(engine.zero_optimization_stage())
        self._kind = type(self.optimizer).__name__
        self.inner: Any = self.optimizer.optimizer if is_own_optimizer(self.optimizer) else self.optimizer
        if self._kind in _NO_TRAINING:
            self.inner = None
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._built_sizes = self._sizes()

    def unsupported(self) -> str | None:
        """What the engine uses that has state which we do not know, or cannot reach."""
        engine, optimizer = self.whole, self.optimizer
        offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
        inner = type(self.inner)
        features = {
            f"a {_classes(engine)[0]}": _classes(engine) != ["DeepSpeedEngine"],
            "NVMe offload": any(offload is not None and offload.device == "nvme" for offload in offloads),
            "mixture-of-experts layers": engine.has_moe_layers,
            "tensor or sequence parallelism": engine.dp_world_size != self.world_size or engine.autotp_size() > 1,
            "curriculum learning or random-LTD": engine.curriculum_learning_enabled() or engine.random_ltd_enabled(),
            "DeepCompile": engine.is_deepcompile_enabled(),
            "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
            "partial optimizer offload": self._kind == _STAGE_3 and getattr(optimizer, "partial_offload", 1) != 1,
            f"the optimizer {inner.__name__}": ".onebit" in inner.__module__ or ".muon" in inner.__module__,
            f"the optimizer {self._kind}": is_own_optimizer(optimizer) and self._kind not in _MASTERS,
        }
        return next((name for name, used in features.items() if used), None)

    @functools.cached_property
    def _powers(self) -> kernel_adapter.RunningPowers | None:
        return kernel_adapter.follow(self.inner, _classes(self.inner))

    def _sizes(self) -> tuple[int, int]:
        return self.whole.train_micro_batch_size_per_gpu(), self.whole.gradient_accumulation_steps()

    def masters(self) -> list[Master]:
        """Empty if the inner optimizer updates the parameters themselves."""
        return list(_MASTERS[self._kind](self.optimizer)) if self._kind in _MASTERS else []

    def passes(self) -> PassCount:
        if "_safelaunch_passes" not in vars(self.whole):
            vars(self.whole)["_safelaunch_passes"] = PassCount(self.whole)
        found: PassCount = vars(self.whole)["_safelaunch_passes"]
        return found

    @contextlib.contextmanager
    def groups_filled(self) -> Iterator[None]:
        """Stage 3 keeps the inner optimizer's groups empty, except for the one master that it is updating."""
        groups = self.inner.param_groups
        if self._kind != _STAGE_3 or any(group["params"] for group in groups):
            yield
            return
        for number, master in enumerate(self.optimizer.fp32_partitioned_groups_flat):
            groups[self.optimizer.sub_group_to_group_id[number]]["params"].append(master)
        try:
            yield
        finally:
            for group in self.inner.param_groups:
                group["params"] = []

    def drop_gathered(self) -> None:
        """Stage 3 keeps small parameters whole between steps. The next forward pass gathers what is dropped."""
        if self.stage == 3:
            getattr(self.optimizer, "parameter_offload", self.optimizer).partition_all_parameters()
            for parameter in self.module.parameters():
                vars(parameter)["ds_secondary_tensor"] = None

    def link_state(self) -> None:
        """As after a first step, so that `safe_get_full_optimizer_state` finds the restored state."""
        if self.stage in (1, 2) and all(master.tensor in self.inner.state for master in self.masters()):
            self.optimizer._lazy_init_hp_params_optimizer_state()

    def _fields(self) -> Iterator[tuple[str, Any, Sequence[str]]]:
        yield "engine", self.whole, (*_COUNTERS, _BOUNDARY)
        if self._kind in _MASTERS:
            own = vars(self.optimizer)
            yield "optimizer", self.optimizer, [name for name in _OUTCOME if name in own]
            if self._kind.startswith("FP16"):
                scaler, dynamic = self.optimizer.loss_scale_config, self.optimizer.loss_scale_config.dynamic_loss_scale
            else:
                scaler = None if self._kind == "BF16_Optimizer" else self.optimizer.loss_scaler
                dynamic = scaler is not None and scaler.dynamic
            if dynamic:
                yield "loss scaler", scaler, _SCALE

    def _autocast_scaler(self) -> Any:
        return self.whole.torch_autocast_z0_gradscaler or getattr(self.optimizer, "torch_autocast_gradscaler", None)

    def progress(self) -> dict[str, Any]:
        """The counters, the loss scale, the last step's outcome, and the batch sizes if training has changed them."""
        state: dict[str, Any] = {}
        for part, owner, names in self._fields():
            state[part] = {name: getattr(owner, name) for name in names}
        if (scaler := self._autocast_scaler()) is not None:
            state["autocast scaler"] = scaler.state_dict()
        if (sizes := self._sizes()) != self._built_sizes:
            state["sizes"] = sizes
        if self._powers is not None:
            state["powers"] = self._powers.run
        return state

    def set_progress(self, state: dict[str, Any]) -> None:
        for part, owner, _ in self._fields():
            for name, value in state.get(part, {}).items():
                setattr(owner, name, value)
        if (scaler := self._autocast_scaler()) is not None and state.get("autocast scaler"):
            scaler.load_state_dict(state["autocast scaler"])
        if "sizes" in state:
            samples, batches = state["sizes"]
            self.whole.set_train_micro_batch_size(samples)
            self.whole.set_train_batch_size(samples * batches * self.world_size)
        if self._powers is not None:
            self._powers.repeat(state.get("powers"))


def _end_to_end(tensor: torch.Tensor, members: Sequence[Any], size: Callable[[Any], int] = torch.numel) -> Master:
    return Master(tensor, list(zip(members, itertools.accumulate(map(size, members), initial=0), strict=False)))


def _as_views(masters: Sequence[Any], groups: Sequence[Any], flats: Sequence[Any]) -> Iterator[Master]:
    """The parameters are views of a flat tensor, in an order and with a padding that only their addresses show."""
    for master, group, flat in zip(masters, groups, flats, strict=True):
        yield Master(master, [(p, p.storage_offset() - flat.storage_offset()) for p in group])


_MASTERS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "DeepSpeedZeroOptimizer": lambda o: _as_views(
        o.single_partition_of_fp32_groups, o.bit16_groups, o.bit16_groups_flat
    ),
    "BF16_Optimizer": lambda o: _as_views(o.fp32_groups_flat_partition, o.bf16_groups, o.bf16_groups_flat),
    "FP16_Optimizer": lambda o: map(_end_to_end, o.fp32_groups_flat, o.fp16_groups),
    "FP16_UnfusedOptimizer": lambda o: (
        Master(master, [(parameter, 0)])
        for masters, group in zip(o.fp32_groups, o.fp16_groups, strict=True)
        for master, parameter in zip(masters, group, strict=True)
    ),
    _STAGE_3: lambda o: (
        _end_to_end(master, group, lambda parameter: partition_of(parameter).numel())
        for master, group in zip(o.fp32_partitioned_groups_flat, o.fp16_groups, strict=True)
    ),
}
