"""InfiniBand and RoCE ports that were up at the launch, and have gone down since."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from .symptoms import Symptom

DEVICES = Path("/sys/class/infiniband")


class InfinibandPorts:
    """Most machines have ports with no cable, so one that was never up says nothing."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._active: list[tuple[str, str]] | None = None

    def __call__(self) -> Iterator[Symptom]:
        if self._active is None:
            ports = sorted((path.parents[1].name, path.name) for path in DEVICES.glob("*/ports/*"))
            self._active = [port for port in ports if is_used(*port, self._environment) and _state(*port) == "ACTIVE"]
        for device, port in self._active:
            if not (state := _state(device, port)).startswith("ACTIVE"):
                text = f"InfiniBand port {device}:{port} was active at the launch, and is now {state}"
                yield Symptom(text, is_sure=state in ("DOWN", "gone"))  # in any other, it is on its way up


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
