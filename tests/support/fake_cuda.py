"""Builds the libraries that stand in for CUDA's driver and for NCCL."""

import subprocess

from support.launching import SCRIPTS
from support.network import need


def build_cuda(directory):
    need("cc")
    for name in ("libcuda.so.1", "libnccl.so.2"):
        output = ["-o", directory / name, f"-Wl,-soname,{name}"]
        subprocess.run(["cc", "-shared", "-fPIC", *output, SCRIPTS / "fake_cuda.c"], check=True)
    return str(directory)
