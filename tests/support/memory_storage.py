"""Storage in memory that behaves as a bucket does: whole objects under flat keys, and no rename, folder or lock."""

import errno
import os
import threading

from safelaunch.storage import Storage


def _error(number, path):
    return OSError(number, os.strerror(number), str(path))


class MemoryStorage(Storage):
    def __init__(self):
        self._objects = {}
        self._lock = threading.Lock()

    def put(self, path, data):
        with self._lock:
            self._objects[str(path)] = bytes(data)

    def put_if_absent(self, path, parts=()):
        data = b"".join(parts)
        with self._lock:
            if str(path) in self._objects:
                raise _error(errno.EEXIST, path)
            self._objects[str(path)] = data

    def get(self, path, start=0, length=None):
        return self._object(path)[start:][:length]

    def size(self, path):
        return len(self._object(path))

    def list(self, folder):
        prefix = f"{folder}/"
        with self._lock:
            below = [key[len(prefix) :] for key in self._objects if key.startswith(prefix)]
        if not below:
            raise _error(errno.ENOENT, folder)
        return sorted({"".join(key.partition("/")[:2]) for key in below})

    def delete(self, path):
        with self._lock:
            self._objects.pop(str(path), None)

    def _object(self, path):
        if (data := self._objects.get(str(path))) is None:
            raise _error(errno.ENOENT, path)
        return data
