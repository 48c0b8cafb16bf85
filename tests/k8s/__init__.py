"""Tests that need a Kubernetes cluster. Run them with `.ci/kubernetes`."""
