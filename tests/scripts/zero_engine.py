"""What the DeepSpeed scripts share: the configuration, the faults inside a step, and an engine's whole state."""

import warnings

import deepspeed
import torch
from planted import ATTEMPT, CONFIG, RANK, digest, note, point

warnings.filterwarnings("ignore", ".*is deprecated. Please use", FutureWarning)  # at each of DeepSpeed's collectives
# Only inference uses this op, and compiling it takes a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Most CPUs only emulate it, which will do to test the loss scaler.
deepspeed.get_accelerator().is_fp16_supported = lambda: True


def each_variant():
    """One launch may train several times, each with other entries in the configuration. It skips the finished ones."""
    for variant in CONFIG.get("variants", [{}]):
        if variant.get("last_attempt", ATTEMPT) < ATTEMPT:
            continue
        before = dict(CONFIG)
        CONFIG.update(variant)
        yield
        CONFIG.clear()
        CONFIG.update(before)


def finish(engine, **more):
    """Leave the whole weights in a file, and note the whole state."""
    name, weights = CONFIG.get("name", "only"), whole_weights(engine)
    if RANK == 0:
        torch.save(weights, f"{name}.pt")
    note(**{name: {**state_of(engine), **more}})


def dtype():
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[CONFIG.get("precision", "fp32")]


def overflow(engine):
    """A factor for the loss. Under stage 0 DeepSpeed does not scale the loss, so no step would overflow by itself."""
    return float("inf") if dtype() == torch.float16 and engine.global_steps == 1 else 1.0


def configuration(**more):
    # Under stage 3 the small parameters stay gathered, the others do not, and a group has several masters.
    zero = {"stage3_param_persistence_threshold": 20, "sub_group_size": 5}
    zero |= {"stage": CONFIG["stage"], "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "zero_optimization": zero | CONFIG.get("zero", {}),
        "bf16": {"enabled": dtype() == torch.bfloat16},
        "fp16": {"enabled": dtype() == torch.float16, "initial_scale_power": 17, "loss_scale_window": 2},
        "zero_force_ds_cpu_optimizer": False,
        **more,
        **CONFIG.get("engine", {}),
    }


def plant_in_step(engine):
    """The others wait for a rank at `before_update` in the step's first collective. At `in_update` it has written."""
    step = engine.optimizer.step

    def planted(*args, **kwargs):
        point("before_update", engine.global_steps + 1)
        return step(*args, **kwargs)

    if (inner := getattr(engine.optimizer, "optimizer", engine.optimizer)) is not engine.optimizer:
        engine.optimizer.step = planted
    inner.register_step_post_hook(lambda *_: point("in_update", engine.global_steps + 1))


def whole_weights(engine):
    """As DeepSpeed itself gathers them: in fp32, if they are trained."""
    found = dict(engine.module.named_buffers())
    in_order = not CONFIG.get("zero", {}).get("round_robin_gradients")  # or DeepSpeed gathers the wrong elements
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        master = deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad and in_order else None
        with deepspeed.zero.GatheredParameters([parameter]):
            found[name] = (parameter if master is None else master).detach().clone()
    return found


def state_of(engine):
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return {
        "weights": digest(whole_weights(engine)),
        "working": digest([getattr(p, "ds_tensor", p) for p in engine.module.parameters()]),
        "moments": digest(list(inner.state.values())),
        "rates": [group["lr"] for group in inner.param_groups],
        "counters": [engine.global_steps, engine.micro_steps, engine.global_samples, engine.skipped_steps],
        "scale": engine._get_optimizer_loss_scale() if dtype() == torch.float16 else None,
        "random": torch.rand(1).item(),
    }
