"""torch's launch configuration, from the options."""

from __future__ import annotations

import argparse
import contextlib
import re
import uuid

from torch.distributed.launcher.api import LaunchConfig

from safelaunch.errors import MachineError, NodeError, UsageError

from .. import torch_adapter
from ..node import blame
from . import values
from .reading import Options

_BACKENDS = ("static", "c10d", "etcd3")  # for several nodes


def launch_config(options: Options, default_log_dir: str) -> LaunchConfig:
    """torchrun's own reading of its flags, after the defaults that it fills in outside its parser."""
    arguments = argparse.Namespace(**vars(options.torchrun))
    arguments.max_restarts = options.max_restarts or 0
    if (nodes := re.fullmatch(r"\s*0*([1-9]\d*)(?::(\d+))?\s*", arguments.nnodes)) is None or int(
        nodes[2] or nodes[1]
    ) < int(nodes[1]):
        raise UsageError(f"--nnodes: {arguments.nnodes!r} is not N or MIN:MAX, with 1 <= MIN <= MAX")
    arguments.log_dir = arguments.log_dir or default_log_dir
    no_endpoint = arguments.rdzv_backend == "static" and not arguments.rdzv_endpoint and arguments.master_port is None
    if arguments.standalone or (no_endpoint and int(nodes[2] or nodes[1]) == 1):
        arguments.rdzv_backend, arguments.rdzv_endpoint, arguments.rdzv_id = "c10d", "localhost:0", str(uuid.uuid4())
    if arguments.master_port is None:
        arguments.master_port = 29500
    if arguments.rdzv_backend not in (known := sorted({*torch_adapter.rendezvous_backends(), *_BACKENDS})):
        raise UsageError(f"--rdzv-backend: {arguments.rdzv_backend!r} is not one of {', '.join(known)}")
    try:
        config = torch_adapter.launch_config(arguments)
    except OSError as error:  # torch makes --log-dir
        raise blame.judged(MachineError(f"bad flag: {error}", error.errno, arguments.log_dir), arguments) from error
    except (ValueError, RuntimeError, AssertionError) as error:
        if (kind := arguments.nproc_per_node) in ("gpu", "xpu") and "is not available" in str(error):
            if torch_adapter.is_built_for(kind):
                raise NodeError(f"--nproc-per-node={kind}: this node has no device whose driver works") from error
            raise UsageError(f"--nproc-per-node={kind}: this build of torch supports no such device") from error
        raise UsageError(f"bad flag: {error}") from error
    config.log_line_prefix_template = arguments.log_line_prefix_template or config.log_line_prefix_template
    _check_durations(config, arguments)
    if config.nproc_per_node < 1 or config.monitor_interval <= 0:
        raise UsageError("--nproc-per-node and --monitor-interval must be above 0")
    if config.rdzv_backend == "static" and config.max_nodes == 1 and arguments.node_rank != 0:
        raise UsageError("with --nnodes=1, --node-rank must be 0")
    if not is_alone(config) and config.rdzv_backend not in _BACKENDS:
        advice = ", and etcd3 is the one for etcd" if config.rdzv_backend.startswith("etcd") else ""
        raise UsageError(f"on several nodes, --rdzv-backend must be one of {', '.join(_BACKENDS)}{advice}")
    return config


def _check_durations(config: LaunchConfig, arguments: argparse.Namespace) -> None:
    """torchrun takes any number for its own."""
    given = {
        "--monitor-interval": config.monitor_interval,
        "--shutdown-timeout": getattr(config, "shutdown_timeout", arguments.shutdown_timeout),
        **{f"--rdzv-conf {k}": v for k, v in config.rdzv_configs.items() if k.endswith(("timeout", "interval"))},
    }
    for flag, value in given.items():
        with contextlib.suppress(ValueError):  # what is no number at all is for the setting's reader to refuse
            if not abs(float(str(value))) <= values.MOST_SECONDS:
                raise UsageError(f"{flag}: {values.too_long(str(value))}")


def is_alone(config: LaunchConfig) -> bool:
    """Whether no other node could come. With etcd even a job of one node can have spares."""
    unknown_port = config.min_nodes == 1 and config.rdzv_endpoint.endswith(":0")
    return config.rdzv_backend != "etcd3" and (config.max_nodes == 1 or unknown_port)
