"""InfiniBand and RoCE ports that were up at the launch, and have gone down since."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from .symptoms import Symptom

DEVICES = Path("/sys/class/infiniband")
FLAP_SECONDS = 8.0  # in which a link may come back. A probe has 10
_LOOK_SECONDS = 0.1
_DOWN = ("DOWN", "gone")  # in any other state, a port is up or on its way


class InfinibandPorts:
    """Most machines have ports with no cable, so one that was never up says nothing."""

    def __init__(self, environment: Mapping[str, str], uses_gpus: bool) -> None:
        self._environment, self._uses_gpus = environment, uses_gpus
        self._active: list[tuple[str, str]] | None = None

    def __call__(self) -> Iterator[Symptom]:
        if self._active is None:
            ports = sorted((path.parents[1].name, path.name) for path in DEVICES.glob("*/ports/*"))
            self._active = [port for port in ports if is_used(*port, self._environment) and _state(*port) == "ACTIVE"]
        deadline = time.monotonic() + FLAP_SECONDS
        while self._is_cut_off(states := {port: _state(*port) for port in self._active}):
            if time.monotonic() >= deadline:
                break
            time.sleep(_LOOK_SECONDS)
        for (device, port), state in states.items():
            if not state.startswith("ACTIVE"):
                text = f"InfiniBand port {device}:{port} was active at the launch, and is now {state}"
                yield Symptom(text, is_sure=state in _DOWN and self._is_cut_off(states))

    def _is_cut_off(self, states: Mapping[tuple[str, str], str]) -> bool:
        """Whether NCCL lacks a port that it needs. One that it was not given may be for storage or management."""
        down = [state in _DOWN for state in states.values()]
        is_named = self._environment.get("NCCL_IB_HCA", "")[:1] not in ("", "^")
        return any(down) and (is_named or (self._uses_gpus and all(down)))


def _state(device: str, port: str) -> str:
    try:
        return (DEVICES / device / "ports" / port / "state").read_text().rpartition(":")[2].strip()
    except FileNotFoundError:
        return "gone"


def is_used(device: str, port: str, environment: Mapping[str, str]) -> bool:
    """As NCCL reads its variables: prefixes, each with a port or none. `^` excludes them, and `=` wants whole names."""
    if environment.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        return False
    text = environment.get("NCCL_IB_HCA", "")
    excludes, text = text.startswith("^"), text.removeprefix("^")
    exact, entries = text.startswith("="), [entry.split(":") for entry in text.removeprefix("=").split(",") if entry]
    named = any(
        (device == name if exact else device.startswith(name)) and rest[:1] in ([], [port]) for name, *rest in entries
    )
    return not entries or named != excludes
