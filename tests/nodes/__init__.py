"""Tests that run agents on hosts in network namespaces. Run them with `scripts/test -m nodes`."""
