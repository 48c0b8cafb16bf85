"""The variables and the command line of each worker, as torchrun makes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from torch.distributed.elastic.agent.server.api import Worker, WorkerGroup

from safelaunch.entry import python_command
from safelaunch.errors import UsageError
from safelaunch.messages import Program

_HANDLING, _MONITORING = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING"
_RETHROWING = "TORCH_NCCL_RETHROW_CUDA_ERRORS"


def nccl_variables(base: Mapping[str, str], timed: bool, watched: bool, ends_hangs: bool) -> dict[str, str]:
    """Keep torch from aborting a rank, as far as we stand in for it and the user has not chosen.

    `timed`: the agent enforces the groups' timeouts. `watched`: workers see NCCL's and CUDA's errors for themselves.
    """
    if _HANDLING in base or not timed:
        # Without rethrowing, the watchdog would swallow the exception by which it ends the process.
        return {_HANDLING: base.get(_HANDLING, "1")}
    variables = {_HANDLING: "0"}
    if watched:
        variables[_RETHROWING] = base.get(_RETHROWING, "0")
        # Only the monitor, or the agent's rules for hangs, can end ranks that all hold the GIL.
        if ends_hangs and "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC" not in base:
            variables[_MONITORING] = base.get(_MONITORING, "0")
    return variables


def leaves_errors_to_script(base: Mapping[str, str]) -> bool:
    """Whether the user has chosen a mode in which NCCL's watchdog does not end the process."""
    return base.get(_HANDLING) in ("0", "2")


def worker_variables(group: WorkerGroup, worker: Worker, restarts: int, base: Mapping[str, str]) -> dict[str, str]:
    spec = group.spec
    variables = {
        "RANK": worker.global_rank,
        "LOCAL_RANK": worker.local_rank,
        "GROUP_RANK": group.group_rank,
        "ROLE_RANK": worker.role_rank,
        "ROLE_NAME": spec.role,
        "LOCAL_WORLD_SIZE": spec.local_world_size,
        "WORLD_SIZE": worker.world_size,
        "GROUP_WORLD_SIZE": group.group_world_size,
        "ROLE_WORLD_SIZE": worker.role_world_size,
        "MASTER_ADDR": group.master_addr,
        "MASTER_PORT": group.master_port,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.rdzv_handler.get_run_id(),
        "TORCHELASTIC_USE_AGENT_STORE": spec.rdzv_handler.use_agent_store,
    }
    if getattr(spec, "virtual_local_rank", False):
        variables.update(LOCAL_RANK=0, CUDA_VISIBLE_DEVICES=_own_device(worker.local_rank, base))
    return {name: str(value) for name, value in variables.items()}


def _own_device(local_rank: int, base: Mapping[str, str]) -> str:
    if (visible := base.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(local_rank)
    if local_rank >= len(devices := visible.split(",")):
        raise UsageError(
            f"--virtual-local-rank: CUDA_VISIBLE_DEVICES={visible} has no device for local rank {local_rank}"
        )
    return devices[local_rank].strip()


def program_for(program: Program, local_rank: int) -> Program:
    """torchrun's one macro. It also turns `$$` into `$`, which we take for an accident and do not copy."""
    arguments = tuple(argument.replace("${local_rank}", str(local_rank)) for argument in program.arguments)
    return dataclasses.replace(program, arguments=arguments)


def cold_command(program: Program, python: str, bootstrap: bool) -> tuple[str, ...]:
    if program.mode == "binary":
        return (program.target, *program.arguments)
    if bootstrap:
        return python_command(python, "bootstrap", program.mode, program)
    return (python, "-u", *(["-m"] if program.mode == "module" else []), program.target, *program.arguments)
