"""Tests that launch no job."""
