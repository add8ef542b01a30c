"""The ledger's three files, and what SQLite's own locks do not protect them from.

SQLite uses POSIX record locks, and a process loses those when it closes any descriptor of the file: for instance after
copying it. Another process would then write at the same time, or believe that it is the last and delete the live WAL.
The locks here belong to a descriptor, so they survive that. SQLite also goes on writing to a file that has been
deleted, so the files are checked before each use.
"""

import errno
import os
import stat
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from amends.errors import LedgerError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

FileId = tuple[int, int]  # device and inode

# From https://sqlite.org/walformat.html: the bytes that every open connection holds a read lock on, the header of the
# WAL's index (page size, frames, salt, frames checkpointed), and the sizes of the WAL's own headers.
_SHARED_BYTES, _INDEX_IN_USE_BYTE = (0x40000002, 510), (128, 1)
_INDEX_HEADER = struct.Struct("=14xHI12xQ56xI")
_WAL_HEADER, _FRAME_HEADER = 32, 24

opening = threading.Lock()  # no thread may connect while another has a descriptor that it is about to close
_open_files: "weakref.WeakValueDictionary[FileId, OpenFiles]" = weakref.WeakValueDictionary()


def check_path(path: Path, create: bool) -> FileId:
    try:
        if create:
            with opening, suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        found = path.stat()
    except FileNotFoundError:
        missing = f"its folder {path.parent} does not exist" if create else "there is no such file"
        raise LedgerError(f"cannot open the ledger {path}: {missing}") from None
    except (OSError, ValueError) as error:
        raise LedgerError(f"cannot open the ledger {path}: {error}") from error
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "not a regular file"
        raise LedgerError(f"the ledger {path} is {what}; name a file, such as trips.db")
    if not (found.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise LedgerError(f"the ledger {path} is read-only; make it writable")
    if 0 < found.st_size < 512:  # SQLite would take a one-byte file for an empty one
        raise LedgerError(f"the ledger {path} cannot be used: file is not a database")
    return found.st_dev, found.st_ino


class OpenFiles:
    """A ledger's files, as this process has them open.

    All its connections share one of these, so that the descriptors are closed only when the last lets go of it.
    """

    def __init__(self, path: Path, file_id: FileId) -> None:
        self._database = os.path.realpath(path)
        self.wal, self._index = f"{self._database}-wal", f"{self._database}-shm"
        self._ids = {self._database: file_id}
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._closers: list[Callable[[], object]] = []
        self._index_descriptor: int | None = None
        self._last_seen = 0, (0, 0)  # the database's size, and how far checkpoints had come

    @staticmethod
    def of(path: Path, file_id: FileId, user: object) -> "OpenFiles":
        with opening:
            files = _open_files.get(file_id)
            if files is None or not files._users:
                files = _open_files[file_id] = OpenFiles(path, file_id)
            files._users.add(user)
            return files

    def release(self, user: object) -> None:
        with opening:
            self._users.discard(user)
            while self._closers and not self._users:
                self._closers.pop()()

    def keep(self) -> None:
        """Tells other processes that the files are in use. SQLite must have opened all three."""
        with opening:
            if self._index_descriptor is None and sys.platform != "win32":  # there, the system does all this itself
                self._ids = self._ids | {name: _id_of(os.stat(name)) for name in (self.wal, self._index)}
                self._read_lock(self._database, *_SHARED_BYTES)
                self._index_descriptor = self._read_lock(self._index, *_INDEX_IN_USE_BYTE)

    def _read_lock(self, name: str, start: int, length: int) -> int:
        descriptor = os.open(name, os.O_RDONLY)
        self._closers.append(_closer(self, descriptor))
        if sys.platform != "win32" and hasattr(fcntl, "F_OFD_SETLK"):
            if sys.platform == "darwin":
                request = struct.pack("qqihh", start, length, 0, fcntl.F_RDLCK, os.SEEK_SET)
            else:
                request = struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
            try:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some sandboxes have no such locks
                    raise
        return descriptor

    def check(self, *, sizes: bool = False) -> None:
        """Raises unless a restart would find these very files. `sizes` are steady only under the writers' lock."""
        found = []
        for name, file_id in self._ids.items():
            try:
                now = os.stat(name)
            except (FileNotFoundError, NotADirectoryError):
                raise self._changed(name, "deleted or moved") from None
            if (now.st_dev, now.st_ino) != file_id:
                raise self._changed(name, "replaced")
            found.append(now.st_size)
        if sizes and self._index_descriptor is not None:
            wal_size, checkpoints = self._read_index()
            if found[1] < wal_size and os.stat(self.wal).st_size < wal_size:  # another program may have just written
                raise self._changed(self.wal, "cut short")
            if found[0] < self._last_seen[0] and checkpoints == self._last_seen[1]:
                raise self._changed(self._database, "cut short or overwritten")
            self._last_seen = found[0], checkpoints

    def lost_only_the_wal(self) -> bool:
        """Whether there are commits that only our descriptors still reach, and that a checkpoint can safely save."""
        if self._index_descriptor is None or not self._read_index()[0]:
            return False
        try:
            if any(_id_of(os.stat(name)) != self._ids[name] for name in (self._database, self._index)):
                return False
        except OSError:
            return False
        return not os.path.exists(self.wal) or os.path.getsize(self.wal) == 0

    def _read_index(self) -> tuple[int, tuple[int, int]]:
        """The least size that the WAL must have, and how far checkpoints have come."""
        assert self._index_descriptor is not None
        header = os.pread(self._index_descriptor, _INDEX_HEADER.size, 0)
        if len(header) < _INDEX_HEADER.size:
            raise self._changed(self._index, "cut short")
        page_size, frames, salt, checkpointed = _INDEX_HEADER.unpack(header)
        return frames and _WAL_HEADER + frames * (_FRAME_HEADER + page_size), (salt, checkpointed)

    def _changed(self, name: str, how: str) -> LedgerError:
        return LedgerError(
            f"the ledger's file {name} was {how} while in use, so nothing more is stored and no call is made;"
            " stop every process that uses the ledger, put it right, and start them again"
        )


class WritersLock:
    """Lets one connection at a time, of any process, write and checkpoint.

    SQLite's own lock does not cover the checkpoint that ends a commit. Before 3.51.3, a checkpoint that meets another
    connection's write can lose that write (https://sqlite.org/wal.html#walresetbug). This lock is on the WAL, which
    SQLite never locks. `acquire` raises `BlockingIOError` rather than wait.
    """

    acquire: Callable[[], object]
    release: Callable[[], object]

    def __init__(self, wal: str) -> None:
        descriptor = os.open(wal, os.O_RDONLY)
        self.close = _closer(self, descriptor)
        if sys.platform == "win32":
            os.lseek(descriptor, 2**40, os.SEEK_SET)  # a lock there keeps others from the bytes that it covers
            self.acquire = partial(_lock_on_windows, descriptor, msvcrt.LK_NBLCK)
            self.release = partial(_lock_on_windows, descriptor, msvcrt.LK_UNLCK)
        else:
            self.acquire = partial(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.release = partial(fcntl.flock, descriptor, fcntl.LOCK_UN)  # no Python frame, so no interrupt


if sys.platform == "win32":

    def _lock_on_windows(descriptor: int, mode: int) -> None:
        try:
            msvcrt.locking(descriptor, mode, 1)
        except PermissionError:
            if mode != msvcrt.LK_UNLCK:
                raise BlockingIOError from None


def _closer(holder: object, descriptor: int) -> Callable[[], object]:
    """Closes the descriptor once: when called, or when its holder is collected."""
    closer = weakref.finalize(holder, os.close, descriptor)
    closer.atexit = False
    return closer


def _id_of(found: os.stat_result) -> FileId:
    return found.st_dev, found.st_ino
