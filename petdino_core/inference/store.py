"""Results that survive a kill: JSON values in SQLite tables, which several ranks can fill together."""

import json
import os
import sqlite3
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from petdino_core import distributed
from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version

FORMAT_VERSION = 1

type Table = MutableMapping[str, Any]


@dataclass(frozen=True)
class ResultStore[T, R]:
    """A table, the key of each item in it, and a codec between results and JSON values."""

    table: Table
    get_key: Callable[[T], str]
    """Runs in a worker thread. A `PetDinoError` or `OSError` skips the item."""
    encode: Callable[[R], Any]
    decode: Callable[[Any], R | None]
    """Returns None for a value that cannot be reused."""

    def load(self, key: str) -> R | None:
        value = self.table.get(key)
        return None if value is None else self.decode(value)

    def save(self, key: str, result: R) -> None:
        self.table[key] = self.encode(result)


class Database:
    """A SQLite file, locked against other processes until it is closed. Without a path it is temporary."""

    def __init__(self, path: Path | None, *, read_only: bool = False) -> None:
        """`read_only` ignores locks, and is valid only while nothing writes to the file."""
        self.path = path
        self._lock = threading.Lock()
        uri = path.absolute().as_uri() + ("?immutable=1" if read_only else "") if path else ""
        self._connection = sqlite3.connect(uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
        try:
            if not read_only:
                self._initialize_file()
        except PetDinoError:
            self.close()
            raise

    def open_table(self, name: str) -> Table:
        return _SqliteTable(self, name)

    def execute(self, statement: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._connection.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise PetDinoError(f"Another run is working on {self.path}; wait, or choose another --out.") from error
            raise PetDinoError(f"Cannot use {self.path}: {error}.") from error

    def merge_shards(self) -> None:
        """Move into this file the rows that ranks wrote to their own files, including ranks that were killed."""
        for path in sorted(self.path.parent.glob(f"{self.path.name}.rank-*.sqlite")) if self.path else ():
            with closing(Database(path)) as shard:
                self.execute("BEGIN")
                for (name,) in shard.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                    self.open_table(name).update(shard.open_table(name))
                self.execute("COMMIT")
            path.unlink()

    def close(self) -> None:
        self._connection.close()

    def _initialize_file(self) -> None:
        self.execute("PRAGMA locking_mode = EXCLUSIVE")
        if version := self.execute("PRAGMA user_version")[0][0]:
            check_format_version(str(self.path), version, FORMAT_VERSION)
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.merge_shards()


@contextmanager
def share_tables(database: Database | None, names: Sequence[str]) -> Iterator[list[Table]]:
    """Yield, on every rank, tables that read the main process's `database`. The other ranks pass None.

    Each rank writes to a file of its own beside the database. Those are merged at the end or, after a kill, when the
    database is next opened. The main process must not write to `database` directly inside the block.
    """
    tables = [database.open_table(name) for name in names] if database else []
    if database and distributed.get_world_size() == 1:
        yield tables
        return
    if database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # A read-only connection sees only the main file.
    path = distributed.broadcast(database.path.absolute() if database and database.path else None)
    assert path is not None
    with ExitStack() as stack:
        if database is None:
            reader = stack.enter_context(closing(Database(path, read_only=True)))
            tables = [reader.open_table(name) for name in names]
        shard = stack.enter_context(closing(Database(Path(f"{path}.rank-{distributed.get_rank()}.sqlite"))))
        yield [ChainMap(shard.open_table(name), table) for name, table in zip(names, tables, strict=True)]
    distributed.gather(None)  # The main process waits until every shard is closed.
    if database:
        database.merge_shards()


class _SqliteTable(MutableMapping[str, Any]):
    """Each value is committed as it is set."""

    def __init__(self, database: Database, name: str) -> None:
        self._execute = database.execute
        self._name = name
        self._execute(f"CREATE TABLE IF NOT EXISTS {name} (key BLOB PRIMARY KEY, value TEXT)")

    def __getitem__(self, key: str) -> Any:
        for (value,) in self._execute(f"SELECT value FROM {self._name} WHERE key = ?", os.fsencode(key)):
            return json.loads(value)
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._execute(f"REPLACE INTO {self._name} VALUES (?, ?)", os.fsencode(key), json.dumps(value))

    def __delitem__(self, key: str) -> None:
        self._execute(f"DELETE FROM {self._name} WHERE key = ?", os.fsencode(key))

    def __iter__(self) -> Iterator[str]:
        return (os.fsdecode(key) for (key,) in self._execute(f"SELECT key FROM {self._name}"))

    def __len__(self) -> int:
        return self._execute(f"SELECT count(*) FROM {self._name}")[0][0]

    def clear(self) -> None:
        self._execute(f"DELETE FROM {self._name}")
