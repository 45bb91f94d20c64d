"""A training run's output directory: its identity in training.json, its lock and its checkpoint."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version, lock_directory, write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    identity: dict[str, Any]
    """Everything that determines the weights, as JSON. Only a run with an equal identity may resume."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The values of the keys that an earlier release did not record."""

    def read_record(self) -> dict[str, Any]:
        """Return the contents of training.json, which are empty for a new run."""
        if not (path := self.path / "training.json").exists():
            return {}
        try:
            record = json.loads(path.read_bytes())
        except ValueError as error:
            raise PetDinoError(f"{path} is corrupt: {error}") from error
        check_format_version(self.path, record.get("format_version"), FORMAT_VERSION)
        return record

    def update_record(self, values: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION} | self.read_record() | values
        with report_write_errors(self.path / "training.json"), write_atomically(self.path / "training.json") as path:
            path.write_text(json.dumps(record, indent=2) + "\n")

    def check(self) -> None:
        """Reject a directory that holds another run, or unrelated files. An unknown value matches any other."""
        record = self.read_record()
        if not record and any(self.path.glob("[!.]*")):
            raise PetDinoError(f"{self.path} holds files that are not this run's; give a new directory as --out.")
        record = record and self.defaults | record
        if not any(self.path.rglob("checkpoint.pt")):  # A run that was out of memory may restart with smaller passes.
            record.pop("images_per_device", None)
        if keys := ", ".join(key for key, value in self.identity.items() if record.get(key, value) != value):
            raise PetDinoError(f"{self.path} holds another run, which differs in {keys}; give a new --out.")
        if (self.path / "config.json").exists() and not (self.path / "checkpoint.pt").exists():
            raise PetDinoError(
                f"{self.path} holds a finished model without its checkpoint.pt, and training would replace it; "
                "give a new --out."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory, remove unfinished writes, and record the identity."""
        with lock_directory(self.path, f"Another process is training in {self.path}."):
            self.check()
            # The second pattern is safetensors' own temporary file.
            for partial_path in [*self.path.rglob(".partial-*"), *self.path.glob(".tmp??????")]:
                partial_path.unlink()
            self.update_record(self.identity)
            yield

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        path = self.path / "checkpoint.pt"
        with report_write_errors(path), write_atomically(path, durable=True) as partial, partial.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION} | state, file)

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not (path := self.path / "checkpoint.pt").exists():
            return None
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise PetDinoError(f"{path} is corrupt; restore it, or delete it to restart the run.") from error


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn a failed write, as to a full disk, into a one-line error."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error  # torch.save masks the OSError.
        if not isinstance(cause, OSError | SafetensorError):
            raise
        reason = getattr(cause, "strerror", None) or cause
        raise PetDinoError(
            f"Cannot write {path}: {reason}. Any earlier checkpoint is intact; free disk space, and rerun to resume."
        ) from error
