"""An ordinary torchrun script. In each attempt, rank 1 fails in the next of the ways that the arguments name."""

import atexit
import ctypes
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record


def real_error():
    raise ValueError("label 1000 is <out> of range")


def exception():
    real_error()


def hydra():
    try:
        real_error()
    except Exception:
        sys.exit(1)


def hard_exit_in_handler():
    try:
        real_error()
    except Exception:
        os._exit(1)


def teardown_first():
    try:
        real_error()
    finally:
        dist.destroy_process_group()


def mismatched_collective():
    try:
        real_error()
    except Exception:
        dist.all_reduce(torch.ones(1))
        raise


def recorded():
    record(real_error)()


def recorded_segfault():
    record(segfault)()


def sys_exit():
    sys.exit(7)


def os_exit():
    os._exit(9)


def native_exit():
    ctypes.CDLL(None)._exit(11)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def sigbus():
    signal.raise_signal(signal.SIGBUS)


ways = sys.argv[1:][int(os.environ["TORCHELASTIC_RESTART_COUNT"]) :]
dist.init_process_group("gloo")
dist.barrier()
if ways and dist.get_rank() == 1:
    atexit.register(os.write, 1, f"exit handler after {ways[0]}\n".encode())
    globals()[ways[0]]()
dist.all_reduce(torch.ones(1000))
dist.destroy_process_group()
