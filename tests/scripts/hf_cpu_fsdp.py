"""Accelerate turns FSDP on only for GPUs and the like, though torch's runs on CPUs with gloo."""

import functools

import torch


@functools.cache
def allow_fsdp_on_cpus():
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    initialize = AcceleratorState.__init__

    def initializing(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.device = torch.device("cpu")
            # Each later `AcceleratorState()` copies it from there.
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initializing
