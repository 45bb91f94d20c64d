"""File system helpers: atomic writes, change detection, locks and format versions."""

import hashlib
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

lazy import psutil
lazy from filelock import FileLock, Timeout

from petdino_core.errors import PetDinoError

PARTIAL_PREFIX = ".partial-"
_MAX_PARTIAL_AGE_SECONDS = 24 * 3600

type FileSignature = list[int] | None


@contextmanager
def write_atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory, which is renamed to `path` if the block succeeds.

    A `durable` file is flushed to the disk first, so that a power failure cannot leave it empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_files(path.parent.absolute())
    temporary_path = path.with_name(f"{_get_host_prefix()}{os.getpid()}-{uuid4().hex[:12]}{path.suffix}")
    temporary_path.touch()
    default_mode = temporary_path.stat().st_mode
    temporary_path.unlink()
    try:
        yield temporary_path
        if temporary_path.is_file():
            temporary_path.chmod(default_mode)  # safetensors makes its files readable by their owner alone.
        if durable:
            with temporary_path.open("ab") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def get_relative_path(path: Path, start: Path) -> str:
    """Return the absolute `path` relative to the directory `start` with forward slashes, unless on another drive."""
    start = start.resolve()
    return Path(os.path.relpath(path, start) if path.anchor == start.anchor else path).as_posix()


def _get_host_prefix() -> str:
    return f"{PARTIAL_PREFIX}{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"


@cache
def _remove_abandoned_files(directory: Path) -> None:
    """Once per directory, remove the temporary files of this host's dead processes, and any that are a day old."""
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        with suppress(OSError):
            process_id = re.match(rf"{re.escape(_get_host_prefix())}(\d+)-", path.name)
            is_old = time.time() - path.stat().st_mtime > _MAX_PARTIAL_AGE_SECONDS
            if is_old or (process_id and not psutil.pid_exists(int(process_id[1]))):
                remove_path(path)


def get_file_signature(path: str | Path) -> FileSignature:
    """Return a value that changes with a file's contents or a directory's listing, or None if `path` is missing."""
    try:
        status = os.stat(path)  # noqa: PTH116 (five times as fast as Path.stat)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def lock_directory(directory: Path, busy_message: str) -> Iterator[None]:
    """Create and lock `directory`, or raise `busy_message` if another process holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise PetDinoError(busy_message) from error
    with lock:
        yield


def check_format_version(path: str | Path, version: object, latest_version: int) -> None:
    """Reject stored data whose format version is not from 1 to `latest_version`."""
    if version not in range(1, latest_version + 1):
        raise PetDinoError(
            f"{path} has format version {version}, and this release reads up to {latest_version}; upgrade petdino."
        )


def get_cache_directory() -> Path:
    """Return the directory of converted weights and annotation indexes. Everything in it can be regenerated."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PETDINO_CACHE") or home / "petdino")
