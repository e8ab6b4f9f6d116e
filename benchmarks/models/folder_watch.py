"""The most folders that one has held at once. inotify gives every change, which sampling cannot."""

import ctypes
import os
import select
import struct
import threading

_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and the length of the name
_CREATE, _DELETE, _OVERFLOW, _IS_FOLDER = 0x100, 0x200, 0x4000, 0x40000000


class FolderWatch:
    """Start it while nothing changes, and read it once it has ended. Renaming adds nothing."""

    def __init__(self, path):
        self._path = path
        self._has_ended = self._has_lost_count = False
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        libc = ctypes.CDLL(None, use_errno=True)
        self._events = libc.inotify_init1(os.O_CLOEXEC)
        if libc.inotify_add_watch(self._events, bytes(self._path), _CREATE | _DELETE) < 0:
            raise OSError(ctypes.get_errno(), f"inotify cannot watch {self._path}")
        self._now = self.most = self._listed()
        self._thread.start()
        return self

    def __exit__(self, kind, *error):
        self._has_ended = True
        self._thread.join()
        os.close(self._events)
        if kind is None and (self._has_lost_count or self._now != self._listed()):
            raise RuntimeError(f"lost count of the folders in {self._path}")

    def _listed(self):
        return sum(entry.is_dir() for entry in os.scandir(self._path))

    def _follow(self):
        while (is_due := select.select([self._events], [], [], 0.1)[0]) or not self._has_ended:
            data, at = os.read(self._events, 1 << 16) if is_due else b"", 0
            while at < len(data):
                _, mask, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                self._has_lost_count |= bool(mask & _OVERFLOW)
                if mask & _IS_FOLDER:
                    self._now += 1 if mask & _CREATE else -1
                    self.most = max(self.most, self._now)
