"""Builds the library that stands in for NVML."""

import subprocess

from support.launching import SCRIPTS
from support.network import need


def build_nvml(directory):
    need("cc")
    library = directory / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, SCRIPTS / "fake_nvml.c"], check=True)
    return library
