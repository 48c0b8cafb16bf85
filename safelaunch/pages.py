"""Advice to the kernel on this process's pages. It changes no byte, so a kernel that refuses it costs only time."""

from __future__ import annotations

import ctypes
import mmap
import os

POPULATE_WRITE = 23  # since Linux 5.14. Before that, pages are made as they are first written to
HUGE_BYTES = 1 << 21
_HUGEPAGE = 14
_COLLAPSE = 25  # since Linux 6.1
_MAP_FIXED, _MAP_FAILED = 0x10, ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None)
_madvise, _mmap, _munmap = _libc.madvise, _libc.mmap, _libc.munmap
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_mmap.restype = ctypes.c_void_p
_munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def advise(address: int, nbytes: int, advice: int) -> None:
    """Unlike `mmap.madvise`, it lets go of the GIL."""
    _madvise(address, nbytes, advice)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For new memory that is about to be filled. Making small pages takes longer than the copy, and so does freeing."""
    start, end = _huge_page_up(address), (address + nbytes) // HUGE_BYTES * HUGE_BYTES
    if start < end:
        advise(start, end - start, _HUGEPAGE)


def _huge_page_up(position: int) -> int:
    return -(-position // HUGE_BYTES) * HUGE_BYTES


def make_huge_pages(memfd: int, start: int, nbytes: int) -> bool:
    """Give a memfd zeroed huge pages, where nothing has been written yet. It grows if need be. False if it got none.

    Few systems let a memfd have them unasked, and asking takes a mapping that is aligned as the file is.
    """
    try:
        for end in range(start + HUGE_BYTES, start + nbytes + 1, HUGE_BYTES):
            os.pwrite(memfd, b"\0", end - 1)  # the kernel collapses nothing that has no page at all
    except OSError:
        return False
    if (room := _mmap(None, nbytes + HUGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)) == _MAP_FAILED:
        return False
    try:
        # Private, since a shared one that a fork took along would keep the file from being sealed.
        address = _mmap(_huge_page_up(room), nbytes, mmap.PROT_READ, mmap.MAP_PRIVATE | _MAP_FIXED, memfd, start)
        return bool(address != _MAP_FAILED and _madvise(address, nbytes, _COLLAPSE) == 0)
    finally:
        _munmap(room, nbytes + HUGE_BYTES)
