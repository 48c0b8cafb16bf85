"""The simulated GPU, with CUDA's registration of host memory and its traps."""

import mmap
import threading

from .simulated_device import Simulated


class Pinning(Simulated):
    """A failure stays as its thread's last error, and a copy must lie inside one registration or outside all."""

    def __init__(self):
        super().__init__()
        self.registered, self.registrations, self.refuses = {}, 0, False
        self.last_error = threading.local()
        self.before_side_copy = lambda: None

    def cudart(self):
        return self

    def cudaHostRegister(self, address, nbytes, flags):
        assert address % mmap.PAGESIZE == nbytes % mmap.PAGESIZE == 0
        if self.refuses or any(at < address + nbytes and address < at + n for at, n in self.registered.items()):
            self.last_error.code = 712
            return 712
        self.registered[address], self.registrations = nbytes, self.registrations + 1
        self.pin(address, nbytes)
        return 0

    def cudaHostUnregister(self, address):
        self.pinned.remove((address, self.registered.pop(address)))
        return 0

    def launch(self, kernel):
        if code := vars(self.last_error).pop("code", 0):
            raise RuntimeError(f"CUDA error: {code}")
        super().launch(kernel)

    def copy_to_host(self, host, source):
        start, end = host.data_ptr(), host.data_ptr() + host.nbytes
        for at, nbytes in self.registered.items():
            if at < end and start < at + nbytes:
                if start < at or end > at + nbytes:
                    raise RuntimeError("CUDA error: invalid argument")
                if self.current_stream() is not self.training:
                    self.launch(self.before_side_copy)
        super().copy_to_host(host, source)
