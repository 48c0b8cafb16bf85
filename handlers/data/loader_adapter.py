"""Every private name of torch's `DataLoader`, of torchdata, litdata and Hugging Face datasets, and every patch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader


@contextmanager
def starting_with(
    loader: Any,
    attributes: Mapping[str, Any],
    beside: bool,
    around: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Iterator[None]:
    """Inside, torch builds its iterator over `loader` from these attributes. A subclass's own code never sees them.

    With `beside`, the iterator that the loader keeps is in use, so the new one gets workers of its own.
    The iterator is built inside `around()`.
    """
    if not isinstance(loader, DataLoader):
        yield
        return
    own, make = vars(loader), loader._get_iterator

    def make_with_attributes() -> Any:
        with _replaced(own, attributes), around():
            return make()

    apart = {"_iterator": None, "persistent_workers": False} if beside else {}
    with _replaced(own, {"_get_iterator": make_with_attributes, **apart}):
        if (kept := own.get("_iterator")) is not None:
            kept._index_sampler = attributes.get("batch_sampler", attributes.get("sampler", kept._index_sampler))
        yield


@contextmanager
def _replaced(own: dict[str, Any], attributes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def keeps_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0


def has_workers(loader: Any) -> bool:
    """Whether persistent workers are running, so that the next iteration draws no seed for new ones."""
    return keeps_workers(loader) and loader._iterator is not None


def start_workers(loader: Any) -> None:
    loader._iterator = loader._get_iterator()


def stop_workers(loader: Any) -> None:
    loader._iterator._shutdown_workers()
    loader._iterator = None


def watch_loaders(made: Callable[[Any], None], starting: Callable[[Any], None]) -> None:
    """Call back when a loader with persistent workers is made, and before an iteration that would start them."""
    initialize, iterate = DataLoader.__init__, DataLoader.__iter__

    @functools.wraps(initialize)
    def initializing(loader: Any, *args: Any, **kwargs: Any) -> None:
        initialize(loader, *args, **kwargs)
        if keeps_workers(loader):
            made(loader)

    @functools.wraps(iterate)
    def iterating(loader: Any) -> Any:
        # The instance has a `_get_iterator` of its own only under `starting_with`, whose caller sees to the workers.
        if keeps_workers(loader) and loader._iterator is None and "_get_iterator" not in vars(loader):
            starting(loader)
        return iterate(loader)

    DataLoader.__init__, DataLoader.__iter__ = initializing, iterating  # type: ignore[method-assign,assignment]


def _is_from(value: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def is_torchdata(loader: Any) -> bool:
    return _is_from(loader, "torchdata") and isinstance(loader, DataLoader)


def iterates_in_its_own_way(loader: Any) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether it is a Hugging Face stream that shuffles through a buffer, which its state leaves out."""
    stages = [vars(dataset).get("_ex_iterable")] if _is_from(dataset, "datasets") else []
    for stage in stages:
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += filter(None, [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())])
    return False


def loaded_an_epochs_end(loader: Any) -> bool:
    """Whether litdata has loaded a finished epoch. It then begins the next, where other loaders give no batch."""
    return _is_from(loader, "litdata") and vars(loader).get("restore") is False


def forget_loaded_place(loader: Any) -> None:
    """Keep litdata and Hugging Face's streams from going back to a loaded place in every new iteration."""
    if _is_from(loader, "litdata") and vars(loader).get("restore"):
        loader.restore = False
    for source in (loader, getattr(loader, "dataset", None)):
        if _is_from(source, "datasets"):
            vars(source)["_starting_state_dict"] = None
