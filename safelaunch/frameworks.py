"""The interface between safelaunch and a training framework, and the list of the frameworks that it has.

Each is a folder of `safelaunch.handlers.integrations`, whose module `framework` has an instance named `FRAMEWORK`.
That module is loaded in every worker before the script has set its variables, so it must import neither torch nor
the framework. Once the framework trains, the folder's code builds a `FrameworkGuard` with the state that it adds,
and commits through it.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .saved import Saved
    from .weights import ModelSource

INTEGRATIONS = "safelaunch.handlers.integrations"


class Export(NamedTuple):
    """A checkpoint in a format that opens without safelaunch."""

    contents: Any
    write: Callable[[Any, Path], None]  # puts the contents at a path, whole or not at all
    merges_flat_state: bool = False  # whether it has the optimizer state of FullyShardedDataParallel's flat parameters


class Unwrapped(NamedTuple):
    """What is inside a framework's wrapper around a loader."""

    loader: Any
    deliver: Callable[[Any], Any]  # what the wrapper does to each batch


class OwnSlots(NamedTuple):
    """The objects of one `protect` call that are a framework's own, and how they are protected."""

    slots: Sequence[Any] = ()  # each a `Slot`
    taken: Collection[str] = ()  # the names of the objects that those slots cover
    added: Mapping[str, Any] = {}  # ordinary objects that go with them, by name


class Framework:
    name: str  # of its folder, and of the flag `--no-NAME` that turns it off
    packages: tuple[str, ...]  # its top-level ones. The template preloads them, and their frames are not the script's
    tested_versions: str
    protected_by: str  # what a script does to be protected, as it reads after "it must". Empty if it calls `protect`
    when_off = ""  # the help of `--no-NAME`
    own_attributes: tuple[str, ...] = ()  # that it sets on a script's modules, and that do not describe them

    def install(self, nodes: int | None) -> None:
        """Called before the script, unless it is turned off. `nodes` is their number, if a job may have several."""

    def rehearse(self) -> None:
        """Called before the script in each run of a drill, also under torchrun, to have its steps followed."""

    def preloads(self) -> tuple[str, ...]:
        """More modules for the template, which has imported the script's libraries by now."""
        return ()

    def fill_caches(self) -> None:
        """In a template that has imported or learned libraries: do once what each worker would do on first use."""

    def imported_on_use(self) -> tuple[str, ...]:
        """Libraries that it will import as the script runs. The template does without them if they fail its audit."""
        return ()

    def rank_keepers(self) -> Mapping[str, tuple[str, ...]]:
        """Its modules that set `rank_zero_only.rank` at import, with the variables that they take the rank from."""
        return {}

    def unwrap(self, value: Any) -> Any:
        """The module or optimizer inside a wrapper of this framework's. Any other value is returned as it is."""
        return value

    def claim(self, objects: Mapping[str, Any]) -> OwnSlots:
        """Slots for those of the unwrapped objects that only it can protect. Raises TypeError if it cannot either."""
        return OwnSlots()

    def unwrap_loader(self, loader: Any) -> Unwrapped | None:
        """None unless `loader` is a wrapper of this framework's."""
        return None

    def expect_loaders(self) -> None:
        """Called when a script imports `ResumableLoader`, since it may give one to this framework."""

    def passes_over(self, loader: Any, seed_batches: bool) -> Any:
        """The `Passes` for a loader of this framework's that iterates in a way of its own. None for any other."""
        return None

    def added_slots(self, objects: Sequence[tuple[str, Any]]) -> Sequence[Any]:
        """The `Slot`s for state that goes with these protected objects, and that a script does not name."""
        return ()

    def export(self, saved: Saved) -> Export | None:
        """The checkpoint in this framework's own format. None unless it is of this framework's training."""
        return None

    def export_model(self, saved: Saved) -> Export | None:
        """For `--model-only`, if this framework has a format of its own for a model without its training state."""
        return None

    def models(self, saved: Saved) -> Mapping[str, ModelSource] | None:
        """Its models, by the keywords that a user names them with. None if they are just the protected modules."""
        return None


@functools.cache
def frameworks() -> tuple[Framework, ...]:
    folders = pkgutil.iter_modules(importlib.import_module(INTEGRATIONS).__path__)
    return tuple(importlib.import_module(f"{INTEGRATIONS}.{f.name}.framework").FRAMEWORK for f in folders if f.ispkg)


def framework_packages() -> frozenset[str]:
    return frozenset(package for framework in frameworks() for package in framework.packages)


def unwrap(value: Any) -> Any:
    for framework in frameworks():
        value = framework.unwrap(value)
    return value


def claim(objects: Mapping[str, Any]) -> OwnSlots:
    total = OwnSlots()
    for framework in frameworks():
        found = framework.claim({name: value for name, value in objects.items() if name not in total.taken})
        total = OwnSlots([*total.slots, *found.slots], {*total.taken, *found.taken}, {**total.added, **found.added})
    return total


def unwrap_loader(loader: Any) -> Unwrapped:
    found = (framework.unwrap_loader(loader) for framework in frameworks())
    return next(filter(None, found), Unwrapped(loader, lambda batch: batch))
