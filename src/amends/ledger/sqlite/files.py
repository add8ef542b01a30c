"""Guards the ledger's three files against what SQLite's own locks do not cover.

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
import time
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

FileId = tuple[int, int]  # A file is identified by its device and inode.

# From https://sqlite.org/walformat.html: the bytes that every open connection holds a read lock on, the header of the
# WAL's index (page size, frames, salt, frames checkpointed), and the sizes of the WAL's own headers.
_SHARED_BYTES, _INDEX_IN_USE_BYTE = (0x40000002, 510), (128, 1)
_INDEX_HEADER = struct.Struct("=14xHI12xQ56xI")
_WAL_HEADER, _FRAME_HEADER = 32, 24
_TIME_GRAIN = 0.05  # Two changes to a folder within this many seconds may get the same time.

opening = threading.Lock()  # No thread may connect while another has a descriptor that it is about to close.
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
    if 0 < found.st_size < 512:  # SQLite would take a one-byte file for an empty one.
        raise LedgerError(f"the ledger {path} cannot be used: file is not a database")
    return found.st_dev, found.st_ino


class OpenFiles:
    """A ledger's files, as this process has them open.

    All the process's connections to a ledger share one instance, so that the descriptors are closed only when the last
    connection releases it.
    """

    def __init__(self, path: Path, file_id: FileId) -> None:
        self.database = os.path.realpath(path)
        self._folder = os.path.dirname(self.database)
        self.wal, self._index = f"{self.database}-wal", f"{self.database}-shm"
        self._ids = {self.database: file_id}
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._closers: list[Callable[[], object]] = []
        self._descriptors: list[int] = []  # These are for the database, the WAL and the index.
        self._folder_seen: tuple[object, float] = None, 0.0  # This is the folder's stamp, and when it was first seen.
        self._folder_checked: object = None  # The folder had this stamp when the names were known to be right.
        self._database_seen = 0, (0, 0)  # This is the database's size, and how far checkpoints had come.

    @staticmethod
    def of(path: Path, file_id: FileId, user: object) -> "OpenFiles":
        with opening:
            files = _open_files.get(file_id)
            if files is None or not files._users:
                files = _open_files[file_id] = OpenFiles(path, file_id)
            files._users.add(user)
            return files

    @staticmethod
    def release(file_id: FileId, user: object) -> None:
        with opening:
            if files := _open_files.get(file_id):
                files._users.discard(user)
                while files._closers and not files._users:
                    files._closers.pop()()

    def keep(self) -> None:
        """Tells other processes that the files are in use. SQLite must have opened all three."""
        with opening:
            if self._descriptors or sys.platform == "win32":  # Windows protects an open file itself.
                return
            names, descriptors = (self.database, self.wal, self._index), []
            for name in names:
                descriptors.append(os.open(name, os.O_RDONLY))
                self._closers.append(_closer(self, descriptors[-1]))
            _read_lock(descriptors[0], *_SHARED_BYTES)
            _read_lock(descriptors[2], *_INDEX_IN_USE_BYTE)
            self._ids = dict(zip(names, map(_id_of, map(os.fstat, descriptors)), strict=True)) | self._ids
            self._descriptors = descriptors

    def check_names(self) -> None:
        """Raises unless a restart would find these very files.

        The files are looked at only when their folder has changed. Recent Linux keeps exact times for a file that
        someone has called `stat` on, and doing that to the WAL makes each commit a quarter slower.
        """
        try:
            folder = os.stat(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            raise _changed(self.database, "deleted or moved") from None
        if (stamp := (folder.st_ino, folder.st_ctime_ns)) == self._folder_checked:
            return
        now, (seen, since) = time.monotonic(), self._folder_seen
        for name in self._ids:
            if how := self._change_of(name):
                raise _changed(name, how)
        if stamp != seen:
            self._folder_seen = stamp, now
        elif now - since > _TIME_GRAIN and folder.st_ctime_ns % 10**9:  # Any further change will alter the stamp.
            self._folder_checked = stamp

    def check_sizes(self) -> None:
        """Raises if a file was cut short in place. Sizes are steady only under the writers' lock."""
        if not self._descriptors:
            return
        database, wal, _ = self._descriptors
        wal_size, checkpoints = self._read_index()
        if os.lseek(wal, 0, os.SEEK_END) < wal_size and self._read_index() == (wal_size, checkpoints):
            raise _changed(self.wal, "cut short")
        size = os.lseek(database, 0, os.SEEK_END)
        if size < self._database_seen[0] and checkpoints == self._database_seen[1]:
            raise _changed(self.database, "cut short or overwritten")
        self._database_seen = size, checkpoints

    def lost_only_the_wal(self) -> bool:
        """Whether there are commits that only our descriptors still reach, and that a checkpoint can safely save."""
        if not self._descriptors or [name for name in self._ids if self._change_of(name)] != [self.wal]:
            return False
        # The index must still describe our WAL, and not one that another process has begun in its place.
        return self._read_index()[0] > 0 and not (os.path.exists(self.wal) and os.path.getsize(self.wal))

    def _change_of(self, name: str) -> str | None:
        try:
            return None if _id_of(os.stat(name)) == self._ids[name] else "replaced"
        except (FileNotFoundError, NotADirectoryError):
            return "deleted or moved"

    def _read_index(self) -> tuple[int, tuple[int, int]]:
        """Returns the least size that the WAL must have, and how far checkpoints have come."""
        header = os.pread(self._descriptors[2], _INDEX_HEADER.size, 0)
        if len(header) < _INDEX_HEADER.size:
            raise _changed(self._index, "cut short")
        page_size, frames, salt, checkpointed = _INDEX_HEADER.unpack(header)
        return frames and _WAL_HEADER + frames * (_FRAME_HEADER + page_size), (salt, checkpointed)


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
            # A Windows lock keeps others from the bytes that it covers, so this one is far past the end.
            os.lseek(descriptor, 2**40, os.SEEK_SET)
            self.acquire = partial(_lock_on_windows, descriptor, msvcrt.LK_NBLCK)
            self.release = partial(_lock_on_windows, descriptor, msvcrt.LK_UNLCK)
        else:
            self.acquire = partial(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A partial has no Python frame, so it cannot be interrupted.
            self.release = partial(fcntl.flock, descriptor, fcntl.LOCK_UN)


if sys.platform == "win32":

    def _lock_on_windows(descriptor: int, mode: int) -> None:
        try:
            msvcrt.locking(descriptor, mode, 1)
        except PermissionError:
            if mode != msvcrt.LK_UNLCK:
                raise BlockingIOError from None


def _read_lock(descriptor: int, start: int, length: int) -> None:
    """Takes a lock that belongs to the descriptor, where the system has such locks."""
    if sys.platform != "win32" and hasattr(fcntl, "F_OFD_SETLK"):
        if sys.platform == "darwin":
            request = struct.pack("qqihh", start, length, 0, fcntl.F_RDLCK, os.SEEK_SET)
        else:
            request = struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


def _changed(name: str, how: str) -> LedgerError:
    return LedgerError(
        f"the ledger's file {name} was {how} while in use, so nothing more is stored and no call is made;"
        " stop every process that uses the ledger, put it right, and start them again"
    )


def _closer(holder: object, descriptor: int) -> Callable[[], object]:
    """Returns a function that closes the descriptor once: when it is called, or when `holder` is collected."""
    closer = weakref.finalize(holder, os.close, descriptor)
    closer.atexit = False
    return closer


def _id_of(found: os.stat_result) -> FileId:
    return found.st_dev, found.st_ino
