"""Which parameters an optimizer has in which group, as a script changes that in training."""

from __future__ import annotations

import gc
import json
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..control.remarks import remark
from ..state.large import is_raw
from ..torch_adapter import module_tables, version_of
from .base import outline_digest
from .peers import storage_address


class Groups:
    """A parameter is labelled by its name among the protected objects, or else by its first place in the optimizer."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, known: Mapping[str, torch.Tensor]) -> None:
        self._name, self._optimizer = name, optimizer
        first = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._by_label = {**{f"#{number}": parameter for number, parameter in enumerate(first)}, **known}
        self._labels = {id(parameter): label for label, parameter in self._by_label.items()}
        self._first_labels = self._now()
        self._first = outline_digest((self._first_labels, [tuple(p.shape) if is_raw(p) else None for p in first]))

    def _now(self) -> list[list[str | None]]:
        return [[self._labels.get(id(p)) for p in group["params"]] for group in self._optimizer.param_groups]

    def layout(self) -> bytes:
        """The labels of each group's parameters. Empty while the groups are as they were at first."""
        if (labels := self._now()) == self._first_labels:
            return b""
        if any(None in group for group in labels):
            remark(self._unknown())
        names = [group.get("param_names") for group in self._optimizer.param_groups]
        return json.dumps({"first": self._first, "labels": labels, "names": names}).encode()

    def _unknown(self) -> str:
        return (
            f"`{self._name}` was given a parameter that protect() has not seen, so a resume cannot give it back; "
            "make the parameter before protect(), and pass it or its module"
        )

    def have_grown(self, layout: bytes) -> bool:
        """Whether the saved groups are others than these, and began as these did."""
        saved = json.loads(layout) if layout else None
        return saved is not None and saved["first"] == self._first and saved["labels"] != self._now()

    def misfits(self, layout: bytes) -> list[str]:
        labels = [label for group in json.loads(layout)["labels"] for label in group]
        if None in labels:
            return [self._unknown()]
        return [f"{label} of `{self._name}` is not protected now" for label in labels if label not in self._by_label]

    def regroup(self, layout: bytes, settings: Sequence[Mapping[str, Any]]) -> None:
        saved, groups = json.loads(layout), self._optimizer.param_groups
        del groups[len(saved["labels"]) :]
        before, count = {id(p) for group in groups for p in group["params"]}, len(groups)
        for number, (labels, names) in enumerate(zip(saved["labels"], saved["names"], strict=True)):
            parameters = [self._by_label[label] for label in labels]
            if number >= count:
                given = parameters if names is None else list(zip(names, parameters, strict=True))
                self._optimizer.add_param_group({**settings[number], "params": given})
            else:
                groups[number]["params"][:] = parameters
                groups[number].update({} if names is None else {"param_names": names})
        if len(groups) > count:
            self._ignore_repeats({id(p) for group in groups for p in group["params"]} - before)

    def _ignore_repeats(self, added: set[int]) -> None:
        """Let the script add a restored group again, as at the top of the resumed epoch. torch would refuse it."""
        add = self._optimizer.add_param_group

        def add_param_group(param_group: dict[str, Any]) -> None:
            given = param_group.get("params") if isinstance(param_group, dict) else None
            if given is not None and not isinstance(given, set):
                given = param_group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
                # It is empty if the script picks the parameters that are still frozen.
                if {id(item[1] if isinstance(item, tuple) else item) for item in given} <= added:
                    return
            add(param_group)

        self._optimizer.add_param_group = add_param_group  # type: ignore[method-assign]


class UnseenBuffers:
    """Watches the buffers of modules that were not protected, though an optimizer holds their parameters."""

    def __init__(self, loose: Sequence[torch.Tensor], protected: Container[int]) -> None:
        self._watched: list[tuple[dict[str, Any], str, torch.Tensor, int]] = []
        wanted = set(map(id, loose))
        # A parameter does not know its module.
        for module in gc.get_objects() if wanted else ():
            if issubclass(type(module), torch.nn.Module) and hasattr(module, "_modules"):
                held = list(map(id, module.parameters()))
                if not wanted.isdisjoint(held) and not any(parameter in protected for parameter in held):
                    self._watch(module)

    def _watch(self, module: torch.nn.Module) -> None:
        for table in (module_tables(child)[1] for child in module.modules()):
            buffers = {name: t for name, t in table.items() if t is not None and is_raw(t) and not t.is_inference()}
            self._watched += [(table, name, tensor, version_of(tensor)) for name, tensor in buffers.items()]

    def forget(self, saved: Iterable[torch.Tensor]) -> None:
        """Stop watching the buffers that some object's `state_dict` has. `saved` is read only if any are watched."""
        if self._watched:
            addresses = set(map(storage_address, saved))
            self._watched = [found for found in self._watched if storage_address(found[2]) not in addresses]

    def changed(self) -> bool:
        return bool(self._watched) and any(
            table.get(name) is not tensor or version_of(tensor) != version
            for table, name, tensor, version in self._watched
        )
