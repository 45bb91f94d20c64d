"""The annotation index: an Arrow file with one row per image, which is rebuilt when a source file changes."""

import csv
import hashlib
import inspect
import json
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ijson
import pyarrow as pa
from filelock import FileLock
lazy from datasets.arrow_writer import ArrowWriter

from petdino_core.data.adapter import AbsentSplitError, Adapter, Category
from petdino_core.data.builder import IndexBuilder
from petdino_core.data.sources import Sources
from petdino_core.errors import PetDinoError
from petdino_core.files import get_cache_directory, get_file_signature, write_atomically
from petdino_core.progress import ProgressTracker

FORMAT_VERSION = 2
"""Part of the cache key, so an index in another format is never opened."""
_BUILTIN_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError, SyntaxError)
_RECORDS_BEFORE_PROGRESS = 100_000  # Fewer take less than a second, and need no progress bar.


@dataclass(frozen=True)
class Index:
    """A split's metadata. The field names are keys of index.json."""

    file: str
    fingerprint: str
    categories: list[Category]
    numbered: bool
    """Whether the source's image ids are integers."""
    federated: bool
    dropped: dict[str, int]
    missing: list[str]

    def map_table(self) -> pa.Table:
        """Memory-map the file as `datasets` does, without its import time of half a second."""
        return pa.ipc.open_stream(pa.memory_map(self.file)).read_all()


def load_index(adapter: Adapter, split: str, image_root: Path | None, progress: ProgressTracker) -> Index:
    """Return the cached index of `split`, or build it if it is stale. One process builds while the others wait."""
    key = repr((FORMAT_VERSION, type(adapter).__module__, type(adapter).__name__, adapter.location, split, image_root))
    directory = get_cache_directory() / "indexes" / hashlib.sha256(key.encode()).hexdigest()[:24]
    directory.mkdir(parents=True, exist_ok=True)
    metadata_path = directory / "index.json"
    source = adapter.splits()[split]
    with FileLock(directory / "lock"):
        if metadata_path.exists():
            metadata = json.loads(metadata_path.read_bytes())
            signatures = metadata.pop("stamps")
            unchanged = all(get_file_signature(path) == signature for path, signature in signatures.items())
            if unchanged and metadata.pop("source") == str(source):
                return Index(**metadata | {"categories": [Category(*fields) for fields in metadata["categories"]]})
        sources = Sources(image_root)
        index = _build_index(adapter, source, sources, directory, progress)
        code_paths = [inspect.getfile(cls) for cls in (IndexBuilder, *type(adapter).__mro__[:-1])]
        signatures = {path: get_file_signature(path) for path in (index.file, *code_paths)} | sources.signatures
        if index.missing:
            signatures |= sources.search_signatures
        with write_atomically(metadata_path) as temporary_path:
            temporary_path.write_text(json.dumps(vars(index) | {"source": str(source), "stamps": signatures}))
        for stale_path in set(directory.glob("*.arrow")) - {Path(index.file)}:
            stale_path.unlink()
        return index


def _build_index(adapter: Adapter, source: Any, sources: Sources, directory: Path, progress: ProgressTracker) -> Index:
    builder = IndexBuilder(directory / "images", sources)
    try:
        records = iter(adapter.read(source, sources))
        builder.add_records(islice(records, _RECORDS_BEFORE_PROGRESS))
        if next_records := list(islice(records, 1)):
            builder.add_records(progress(chain(next_records, records), f"Indexing {adapter.location.name}"))
    except (*_BUILTIN_PARSE_ERRORS, ijson.JSONError, csv.Error) as error:
        raise PetDinoError(f"{sources.locate_error(error) or adapter.location}: {_describe_error(error)}.") from error
    if unlistable := sources.unlistable_directories:
        builder.dropped[f"directories that cannot be listed, such as {min(unlistable)}"] = len(unlistable)
    missing = list(builder.missing.values())
    if not builder.images:
        detail = f"; {len(missing):,} are not on disk, such as {missing[0]}" if missing else ""
        raise AbsentSplitError(f"{adapter.location}: no labelled images found{detail}.")
    table, fingerprint = builder.build_table()
    path = directory / f"{fingerprint}.arrow"
    with write_atomically(path) as temporary, ArrowWriter(path=str(temporary), fingerprint=fingerprint) as writer:
        writer.write_table(table, writer_batch_size=len(table))
        writer.finalize()
    return Index(
        file=str(path),
        fingerprint=fingerprint,
        categories=builder.list_categories(),
        numbered=all(isinstance(image_id, int) and abs(image_id) < 2**63 for image_id in builder.images),
        federated=all(image.negatives is not None for image in builder.images.values()),
        dropped=dict(+builder.dropped),
        missing=missing,
    )


def _describe_error(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, UnicodeError):
        return "this is not UTF-8 text; save the file as UTF-8"
    message = getattr(error, "msg", None) or (error.args[0] if error.args else repr(error))
    text = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
    return text.partition("\n")[0].rstrip(". ")
