"""A disk that knows what was synced, and so what a power cut could leave.

It hooks the `os` calls only to know when to look. What changed is read from the real files, so a write by any
other route is seen too, and counts as unsynced. A sync by any other route does not count.
"""

import contextlib
import os
import stat
import sys
from pathlib import Path
from unittest import mock

STYLES = ("dropped", "kept", "names kept", "cut", "reordered", "garbled")
_SECTOR = 512
_CHANGES = ("open", "write", "pwrite", "ftruncate", "replace", "rename", "unlink", "remove", "mkdir")
_SYNCS = ("fsync", "fdatasync")
_open = os.open


class Killed(BaseException):
    """The process has died. No handler of its own can change a file any more."""


class Disk:
    """Tracks a folder. What is in it at the start is durable."""

    def __init__(self, root, without=None):
        self.root = root
        self.without = without  # The (file, line) of a sync call that is to do nothing.
        self.on_step = self.now  # What takes its place must call `now` too.
        self.fault = self.struck = None
        self.steps_to_fault = 0
        self._versions = {}  # For each inode, what it has held since its last sync: bytes, or names.
        self._pins = []  # Open descriptors keep inode numbers from being used again.
        self._top = self._look(root)

    def _look(self, path, start=True):
        status = os.stat(path)
        inode, folder = status.st_ino, stat.S_ISDIR(status.st_mode)
        if folder:
            now = {name: self._look(f"{path}/{name}", start) for name in sorted(os.listdir(path))}
        else:
            with open(path, "rb", buffering=0) as file:
                now = file.read()
        if inode not in self._versions:
            self._pins.append(_open(path, os.O_RDONLY))
            self._versions[inode] = (now if start else type(now)(),)
        if now != self._versions[inode][-1]:
            self._versions[inode] += (now,)
        return inode

    def now(self):
        """This moment, for `crash`."""
        self._look(self.root, start=False)
        return self._top, dict(self._versions)

    @contextlib.contextmanager
    def watching(self):
        with contextlib.ExitStack() as stack:
            for name in _CHANGES + _SYNCS:
                stack.enter_context(mock.patch.object(os, name, self._hook(name, getattr(os, name))))
            try:
                yield self
            finally:
                for fd in self._pins:
                    os.close(fd)

    def _hook(self, name, real):
        def call(target, *args, **options):
            if isinstance(target, int):
                ours = os.fstat(target).st_ino in self._versions
            else:
                ours = str(target).startswith(str(self.root))
            if not ours or (name == "open" and not args[0] & (os.O_CREAT | os.O_TRUNC)):
                return real(target, *args, **options)
            if self.struck is Killed:
                raise Killed
            self.steps_to_fault -= 1
            if self.fault and not self.steps_to_fault:
                if name == "pwrite":
                    real(target, args[0][: len(args[0]) // 2], args[1])
                self.struck = self.fault
                self.now()
                raise self.fault
            result = self._sync(target) if name in _SYNCS else real(target, *args, **options)
            self.on_step()
            return result

        return call

    def _sync(self, fd):
        caller = sys._getframe(3)  # Past the hook, and `disk.sync` or `disk.sync_folder`.
        if (caller.f_code.co_filename, caller.f_lineno) != self.without:
            self.now()
            inode = os.fstat(fd).st_ino
            self._versions[inode] = self._versions[inode][-1:]


def crash(moment, style, random):
    """What a power cut leaves, as nested tuples of (name, content)."""
    top, versions = moment

    def survivor(inode):
        history = versions[inode]
        if isinstance(history[0], bytes):
            return _content(history, style, random)
        fixed = {"dropped": history[0], "kept": history[-1], "names kept": history[-1]}.get(style)
        names = sorted(set().union(*history))
        chosen = [(name, (random.choice(history) if fixed is None else fixed).get(name)) for name in names]
        return tuple((name, survivor(child)) for name, child in chosen if child)

    return survivor(top)


def _content(history, style, random):
    if len(history) == 1 or style in ("dropped", "names kept"):
        return history[0]
    if style == "kept":
        return history[-1]
    safe = len(os.path.commonprefix(history))  # noqa: RUF071 (these are contents, not paths)
    data = random.choice(history[1:])
    if style == "cut":
        return data[: random.randint(safe, len(data))]
    result = bytearray(data)
    for sector in range(safe - safe % _SECTOR, len(data), _SECTOR):
        start, stop = max(sector, safe), min(sector + _SECTOR, len(data))
        if style == "reordered":
            result[start:stop] = random.choice(history)[start:stop].ljust(stop - start, b"\0")
        elif start < stop and random.random() < 0.5:
            stop = random.choice((stop, random.randint(start + 1, stop)))
            result[start:stop] = random.randbytes(stop - start)
    return bytes(result)


def lay_out(tree, path):
    """Write what `crash` gave into a new folder."""
    os.mkdir(path)
    for name, content in tree:
        if isinstance(content, bytes):
            Path(path, name).write_bytes(content)
        else:
            lay_out(content, f"{path}/{name}")
