"""What a job needs of its store. `tests/processes/test_key_value_stores.py` holds both implementations to it."""

from __future__ import annotations

from typing import Protocol


class StoreError(Exception):
    """The store did not answer. A write that ends this way may still have been applied."""


class StoreRefusedError(StoreError):
    """The store answered, and asking again will not help: a certificate or a password is wrong."""


class KeyValue(Protocol):
    """Every call blocks, for a bounded time."""

    def get(self, key: str) -> str | None: ...

    def compare_and_set(self, key: str, expected: str | None, value: str | None, seconds: float) -> str | None:
        """Put `value`, or with None remove the key, if it holds `expected`. Returns what it holds afterwards.

        The value lapses unless it is renewed every `seconds`.
        """

    def renew(self, key: str) -> bool:
        """Keep the value that this client put. False if it has lapsed."""

    def wait(self, key: str, known: str | None, seconds: float) -> None:
        """Return once the key may hold something other than `known`, or after `seconds`."""
