"""The private names and patches of torch that workers use, process groups aside. It does not import torch by itself."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from safelaunch.checkpoint import plain_key

from .startup.importhooks import when_imported

if TYPE_CHECKING:
    import torch

C10D = "torch.distributed.distributed_c10d"

# The first optimizer imports `torch._dynamo`, which takes as long as torch. The others are imported in a first step.
LAZY_IMPORTS = ("torch._dynamo", "torch.distributed.tensor", "torch.profiler._cupti_monitor")
# What the first `torch.compile` imports, which takes longer than a compilation that its caches can answer.
COMPILER_IMPORTS = (
    "torch._inductor.compile_fx",
    "torch._dynamo.repro.after_dynamo",
    "torch._dynamo.repro.after_aot",
    "torch._dynamo.backends.distributed",
    "torch._inductor.codegen.cpp",
    "torch.export._trace",
)

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def local_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part starts in the whole tensor."""
    if not is_dtensor(tensor):
        return (0,) * int(tensor.dim())
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def tensor_over(address: int, nbytes: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A flat tensor over memory that it does not own."""
    import torch

    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (nbytes // dtype.itemsize,), (1,))


def scaler_state(scaler: Any, read: Callable[[torch.Tensor], Any]) -> dict[str, Any] | None:
    """The `state_dict` of torch's own gradient scaler, with `read` in place of `.item()`. None for anything else."""
    original = sys.modules["torch"].amp.GradScaler
    names = "state_dict", "get_scale", "_get_growth_tracker"
    if not isinstance(scaler, original) or any(
        getattr(getattr(scaler, name, None), "__func__", None) is not getattr(original, name, ...) for name in names
    ):
        return None
    try:
        scale, tracker = scaler._scale, scaler._growth_tracker
        if scale is None or tracker is None:
            return None
        readers = {"get_scale": lambda: read(scale), "_get_growth_tracker": lambda: read(tracker)}
        return dict(original.state_dict(SimpleNamespace(**vars(scaler), **readers)))
    except AttributeError:
        return None


def unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    import torch

    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif (original := module._modules.get("_orig_mod")) is not None:
            module = original
        else:
            return module


def ddp_of(module: torch.nn.Module) -> torch.nn.parallel.DistributedDataParallel | None:
    import torch

    inner = module._modules.get("_orig_mod", module)
    return inner if isinstance(inner, torch.nn.parallel.DistributedDataParallel) else None


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The live dictionaries of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def _flat_wrappers(module: torch.nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp.FullyShardedDataParallel.fsdp_modules(module) if fsdp is not None else []


def has_flat_parameters(module: torch.nn.Module) -> bool:
    return bool(_flat_wrappers(module))


def _without_wrappers(name: str) -> str:
    for prefix in ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_forward_module."):
        name = name.replace(prefix, "")
    return plain_key(name)


def flat_shards(module: torch.nn.Module) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """This rank's shard of each flat parameter, and how to take the whole apart. FSDP never swaps these out."""
    prefixes = {id(child): f"{name}." if name else "" for name, child in module.named_modules()}
    shards = []
    for wrapper in _flat_wrappers(module):
        if (handle := wrapper._handle) is None:
            continue
        flat, prefix = handle.flat_param, prefixes[id(wrapper)]
        named = iter(zip(flat._fqns, flat._shapes, strict=True))
        parts = []
        for numel, padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            name, shape = (None, (numel,)) if padding else next(named)
            parts.append((name and _without_wrappers(prefix + name), list(shape)))
        tied = [
            [_without_wrappers(prefix + ".".join(filter(None, pair))) for pair in ((i[2], i[0]), (i[5], i[3]))]
            for i in flat._shared_param_infos
        ]
        ranks = sys.modules[C10D].get_process_group_ranks(handle.process_group) if handle.uses_sharded_strategy else [0]
        # Before the first forward pass there is no `_local_shard` yet, and the parameter itself is the shard.
        shards.append((getattr(flat, "_local_shard", flat), {"ranks": ranks, "parts": parts, "tied": tied}))
    return shards


def flat_views(module: torch.nn.Module) -> set[tuple[int, str]]:
    """Where FSDP puts its views of flat parameters: a module's id, and a name."""
    flats = [wrapper._handle.flat_param for wrapper in _flat_wrappers(module) if wrapper._handle is not None]
    return {(id(info[1]), info[0]) for flat in flats for info in (*flat._param_infos, *flat._shared_param_infos)}


def unsharded_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The persistent buffers of a module with flat parameters, and the parameters that FSDP does not manage."""
    managed = flat_views(module)
    found: dict[str, torch.Tensor] = {}
    for prefix, child in module.named_modules():
        for name, tensor in (*child._parameters.items(), *child._buffers.items()):
            skipped = name == "_flat_param" or name in child._non_persistent_buffers_set or (id(child), name) in managed
            if tensor is not None and not skipped:
                found[_without_wrappers(f"{prefix}.{name}" if prefix else name)] = tensor
    return found


def local_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that holds this rank's state. ZeRO's own `state_dict` needs a collective first."""
    module = sys.modules.get("torch.distributed.optim")
    if module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer):
        if getattr(optimizer, "_overlap_with_ddp", False):
            raise TypeError(
                "ZeroRedundancyOptimizer with overlap_with_ddp updates weights during backward; it cannot be protected"
            )
        local: torch.optim.Optimizer = optimizer.optim
        return local
    return optimizer


def hook_numbers(parameters: Collection[torch.Tensor], optimizer: object) -> set[int]:
    """Of the hooks on the parameters' gradients, and around the optimizer's step. torch gives no number out twice."""
    tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")]
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        tables += map(operator.attrgetter(name), parameters)
    return {number for table in filter(None, tables) for number in table}


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    import torch

    return bool(
        type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
        or optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
    )


_MODULE_HOOK = -1  # torch numbers its own from 0
_before_module: list[Callable[[Any, Any, Any], None]] = []


def before_any_module(callback: Callable[[Any, Any, Any], None] | None) -> None:
    """Call `callback(module, args, kwargs)` before each eager call of a module with gradients on. None ends that.

    A hook on the module itself would be copied, pickled and compiled with it, and would turn its fast paths off.
    """
    modules: Any = sys.modules["torch.nn.modules.module"]
    if callback is None:
        modules._global_forward_pre_hooks.pop(_MODULE_HOOK, None)
        return
    if not _before_module:
        _hide_module_hook(modules)
    _before_module[:] = [callback]
    modules._global_forward_pre_hooks[_MODULE_HOOK] = _module_hook


def _hide_module_hook(modules: Any) -> None:
    """A compiled module warns of any global hook, which ours gives no cause for."""
    hide_from_compiler(_module_hook)
    _torch.append(sys.modules["torch"])
    has_any = getattr(modules, "_has_any_global_hook", bool)

    def has_others() -> Any:
        ours = modules._global_forward_pre_hooks.pop(_MODULE_HOOK, None)
        try:
            return has_any()
        finally:
            modules._global_forward_pre_hooks.update({_MODULE_HOOK: ours} if ours else {})

    hide_from_compiler(has_others)
    modules._has_any_global_hook = has_others


_torch: list[Any] = []


def _module_hook(module: Any, args: Any) -> None:
    if not _torch[0].compiler.is_compiling() and _torch[0].is_grad_enabled():
        # torch gives a global hook no keyword arguments, and most of Hugging Face's models get nothing else.
        _before_module[0](module, args, sys._getframe(1).f_locals.get("kwargs"))


def awaited_batch(frames: Iterable[FrameType]) -> tuple[int, int] | None:
    """If the stack waits for a loader worker: what tells this wait from the one for any other batch."""
    for frame in frames:
        if frame.f_code.co_name == "_try_get_data":
            batches = frame.f_locals.get("self")
            return id(batches), getattr(batches, "_num_yielded", 0)
    return None


def ignore_loader_deaths() -> Callable[[], None]:
    """Stop torch's SIGCHLD handler from raising. Returns what undoes it."""
    if (module := sys.modules.get("torch.utils.data._utils.signal_handling")) is None:
        return lambda: None
    handling: Any = module
    handling._error_if_any_worker_fails = lambda: None
    return lambda: setattr(handling, "_error_if_any_worker_fails", sys.modules["torch"]._C._error_if_any_worker_fails)


def on_optimizer_step(callback: Callable[[], None]) -> None:
    def register(torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        tracing = torch.compiler.is_dynamo_compiling
        register_optimizer_step_post_hook(lambda *_: None if tracing() else callback())

    when_imported("torch", register)


def hide_from_compiler(*functions: Any) -> None:
    """Keep `torch.compile` from compiling these when they are called between two of its graphs."""
    for function in functions:
        when_imported("torch._dynamo", lambda dynamo, code=function.__code__: dynamo.eval_frame.skip_code(code))  # type: ignore[misc]


def wrap_function(module: str, name: str, wrap: Callable[[Any], Any], exported_by: str) -> None:
    """Replace a function in the module that defines it and in the package that exports it."""

    def patch(package: Any) -> None:
        if (original := getattr(package, name, None)) is None:
            return
        wrapper = functools.wraps(original)(wrap(original))
        setattr(package, name, wrapper)
        setattr(sys.modules[module], name, wrapper)

    when_imported(exported_by, patch)


def skip_library_teardown() -> None:
    """At exit torch unregisters its operators one by one, which takes longer than all the rest of a failure."""
    for finalizer, info in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if getattr(info.func, "__module__", None) == "torch.library":
            finalizer.atexit = False


def without_rank_prefix(excepthook: Any) -> Any:
    """The hook that `init_process_group` wrapped."""
    while getattr(excepthook, "__name__", "") == "_distributed_excepthook":
        excepthook = inspect.getclosurevars(excepthook).nonlocals["old_hook"]
    return excepthook


def use_error_handler(create: Callable[[], object]) -> None:
    """Make `@record` use our handler."""
    when_imported(
        "torch.distributed.elastic.multiprocessing.errors", lambda errors: setattr(errors, "get_error_handler", create)
    )
