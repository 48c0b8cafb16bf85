"""Every private torch name that the agent uses, and the differences between torch's versions."""

from __future__ import annotations

import abc
import argparse
import contextlib
import inspect
import logging
import signal
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed import run
from torch.distributed.elastic import events
from torch.distributed.elastic.agent.server.api import RunResult, SimpleElasticAgent, Worker, WorkerGroup, WorkerSpec
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry
from torch.distributed.launcher.api import LaunchConfig


class ElasticAgentBase(SimpleElasticAgent):
    """torch's agent, with the hooks that we fill in under public names.

    It keeps the workers' description, and torch's events and metrics. Its loop is replaced: that one polls, and kills
    the survivors as soon as it sees a failure.
    """

    def __init__(self, spec: WorkerSpec) -> None:
        for name in ("_invoke_run", "_assign_worker_ranks", "_start_workers", "_stop_workers", "_shutdown"):
            getattr(SimpleElasticAgent, name)  # if it has moved, our override would silently do nothing
        super().__init__(spec)

    @abc.abstractmethod
    def supervise(self) -> RunResult: ...

    @abc.abstractmethod
    def assign_ranks(self, group_rank: int) -> list[Worker]: ...

    @abc.abstractmethod
    def start_workers(self, group: WorkerGroup) -> dict[int, int]: ...

    @abc.abstractmethod
    def shut_down(self) -> None: ...

    def begin_attempt(self, restarts: int, most: int) -> None:
        self._worker_group.spec.max_restarts, self._remaining_restarts = most, most - restarts
        self._initialize_workers(self._worker_group)

    def record_end(self, succeeded: bool) -> None:
        event = self.get_event_succeeded() if succeeded else self.get_event_failed()
        events.record(event, self._event_handler())

    def _event_handler(self) -> str:
        return getattr(self._worker_group.spec, "event_log_handler", "null")

    def _construct_event(self, state: str, source: events.EventSource, *args: Any, **kwargs: Any) -> events.Event:
        if self._event_handler() == "null":  # each real event costs a DNS lookup
            return events.Event(state, source)
        return super()._construct_event(state, source, *args, **kwargs)

    def _invoke_run(self, role: str = "default") -> RunResult:
        return self.supervise()

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        return self.assign_ranks(group_rank)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        return self.start_workers(worker_group)

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, *args: Any, **kwargs: Any) -> None:
        self.shut_down()

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self.shut_down()

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        return RunResult(worker_group.state)


def worker_spec(config: LaunchConfig, **fields: Any) -> WorkerSpec:
    shared = inspect.signature(WorkerSpec).parameters.keys() & vars(config).keys()
    return WorkerSpec(
        **{name: getattr(config, name) for name in shared}, local_world_size=config.nproc_per_node, **fields
    )


def destinations(parser: argparse.ArgumentParser) -> set[str]:
    return {action.dest for action in parser._actions}


def launch_config(arguments: argparse.Namespace) -> LaunchConfig:
    with _quiet(run.logger):
        return run.config_from_args(arguments)[0]


@contextlib.contextmanager
def _quiet(logger: logging.Logger) -> Iterator[None]:
    """torch warns in five lines that it has set OMP_NUM_THREADS, and of flags that one node has no use for."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def is_built_for(kind: str) -> bool:
    """Whether torch could use a `gpu` or an `xpu`, on a machine that had one."""
    return bool(torch.backends.cuda.is_built() if kind == "gpu" else getattr(torch.version, "xpu", None))


def rendezvous_backends() -> list[str]:
    return sorted(rendezvous_handler_registry._registry)


def turn_on_recorder(environment: dict[str, str]) -> None:
    """Older versions have it off unless asked, and then a rank in DDP's all-reduce looks as stuck as the culprit."""
    if torch.__version__ < "2.13" and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in environment:
        environment.setdefault("TORCH_FR_BUFFER_SIZE", "2000")


def records_collectives(environment: Mapping[str, str]) -> bool:
    """Whether workers will have the flight recorder, which is how the agent sees a collective that is overdue."""
    size = environment.get("TORCH_FR_BUFFER_SIZE", environment.get("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return size != "0" and hasattr(torch._C._distributed_c10d, "_dump_fr_trace")


def shows_nccl_errors() -> bool:
    """Whether a worker can ask for the errors of its NCCL groups, and of CUDA's driver, which ROCm lacks."""
    group = getattr(torch._C._distributed_c10d, "ProcessGroupNCCL", None)
    return torch.version.hip is None and (group is None or hasattr(group, "get_error"))


def binds_numa(config: LaunchConfig) -> bool:
    return getattr(config, "numa_options", None) is not None


def with_numa_binding(command: tuple[str, ...], local_rank: int, config: LaunchConfig) -> tuple[str, ...]:
    if not binds_numa(config):
        return command
    from torch.numa import binding

    return binding._maybe_wrap_command_args_with_numa_binding(
        command, gpu_index=local_rank, numa_options=config.numa_options
    )
