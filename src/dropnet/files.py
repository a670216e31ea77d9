"""Reading text, and writing so that a kill or a full disk leaves the old file whole."""

import errno
import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dropnet.errors import DropnetError, being_written

PARTIAL_SUFFIX = ".dropnet-partial"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_text(path: Path, advice: str = "Save it as UTF-8.") -> str:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            return "".join(lines)  # By lines, so that a video given by mistake fails at once.
    except UnicodeDecodeError as error:
        raise DropnetError(f"{path} is not UTF-8 text. {advice}") from error


@contextmanager
def writing(target: Path | str) -> Iterator[None]:
    """Adds the name to the error of a full disk, which an open file raises without one."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and not error.filename:
            error.filename = os.fspath(target)
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once the block has ended without an error.

    It keeps the permissions of the file that it replaces. A second writer waits for the first.
    """
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    replaced = path.stat() if path.is_file() else None
    with writing(path), _claimed(partial, 0o600 if replaced else 0o666):
        try:
            with partial.open("w+b") as file:
                yield file
                flush_to_disk(file)
            if replaced:
                _take_permissions(partial, replaced)
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


@contextmanager
def _claimed(partial: Path, mode: int) -> Iterator[None]:
    """Creates and locks the file. With one fixed name, a killed writer's file is used again."""
    if sys.platform == "win32":  # There, a file that is still open cannot be renamed.
        yield
        return
    import fcntl

    while True:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The writer that held the lock has renamed its file, or deleted it.
            if _is_at(descriptor, partial):
                yield
                return
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _take_permissions(path: Path, replaced: os.stat_result) -> None:
    if sys.platform != "win32":
        for owner in (-1, replaced.st_uid):  # Only root may keep another user as the owner.
            with suppress(OSError):
                os.chown(path, owner, replaced.st_gid)
    with suppress(OSError):  # Some file systems have no modes.
        path.chmod(stat.S_IMODE(replaced.st_mode))


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def cache_folder() -> Path:
    """Where dropnet keeps this user's own files. It need not exist."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("DROPNET_CACHE") or f"{caches}/dropnet"
    folder = os.path.expanduser(folder)  # noqa: PTH111 (Path's raises for a user without a home)
    if folder.startswith("~"):
        raise DropnetError("This user has no home folder. Set DROPNET_CACHE to a writable folder.")
    return Path(folder)


def writable_cache(name: str) -> Path:
    """Makes a folder in the cache that only this user can open."""
    folder = cache_folder() / name
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise DropnetError(f"{folder} cannot be written. Set DROPNET_CACHE to a writable folder.")
    return folder


def journal_path(result_file: Path) -> Path:
    """The progress file that lies beside a result file."""
    return result_file.with_name(result_file.name + ".progress")


def unfinished_mark(result_file: Path) -> Path:
    """The empty file that lies beside a result file from the start of its job to the end."""
    return Path(f"{result_file.resolve()}.dropnet-unfinished")


@contextmanager
def exclusive(lock: Path, guarded: Path) -> Iterator[None]:
    """Keeps a second process from writing `guarded`. A killed process leaves no lock behind."""
    import filelock  # Here, since it imports asyncio.

    try:
        held = filelock.FileLock(lock, timeout=0).acquire()
    except filelock.Timeout as error:
        raise being_written(guarded) from error
    with held:
        yield


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def path_text(path: str | os.PathLike[str]) -> str:
    """The path as valid Unicode, which JSON and Parquet need. Other bytes become escapes."""
    text = os.fspath(path)
    return text if text.isascii() else os.fsencode(text).decode("utf-8", "backslashreplace")
