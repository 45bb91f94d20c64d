"""An evaluation's `--out`: its lock, its cache, and a manifest that protects earlier results and edited files."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from petdino_core.data.images import OUTPUT_MARKER
from petdino_core.detector import Detector
from petdino_core.errors import PetDinoError
from petdino_core.evaluation.cache import compute_sample_digest
from petdino_core.evaluation.metrics import get_settings
from petdino_core.evaluation.planning import Job, Plan
from petdino_core.files import check_format_version, compute_file_digest, lock_directory

FORMAT_VERSION = 1
_OUTPUT_NAMES = ("coco_results.json", "coco_ground_truth.json", "evaluation.html", "metrics.json")
_MANIFEST_NAME = ".petdino-eval.json"
_IDENTIFYING_IMAGE_COUNT = 16


class Identity(BaseModel):
    """What an evaluation measures. Results with another identity are replaced only on request."""

    settings: dict[str, Any] = {}
    image_digests: list[str | None] = []
    """Of a few images. Datasets with equal labels differ if they share none of these, so a repair is no difference."""

    @classmethod
    def from_job(cls, plan: Plan, job: Job | None, detector: Detector) -> Identity:
        """A suite's own directory has no `job`."""
        settings = {key: value for key, value in get_settings(plan, detector).items() if key != "petdino"}
        settings["model"] = [settings.pop("model_fingerprint"), detector.configuration]
        if job is None:
            return cls(settings=settings | {"dataset": list(plan.jobs)})
        settings["dataset"] = job.dataset.fingerprint
        settings["bank"] = job.bank and detector.prepare(bank=job.bank).fingerprint
        settings["examples"] = job.examples and job.examples.fingerprint
        indices = range(0, len(job.dataset), max(1, len(job.dataset) // _IDENTIFYING_IMAGE_COUNT))
        return cls(settings=settings, image_digests=[compute_sample_digest(job.dataset[index]) for index in indices])

    def list_differences(self, other: Identity) -> list[str]:
        keys = [key for key, value in self.settings.items() if other.settings.get(key) != value]
        has_other_images = self.image_digests and set(self.image_digests).isdisjoint(other.image_digests)
        return keys or (["images"] if has_other_images else [])


class _Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    identity: Identity = Identity()
    digests: dict[str, list[str]] = {}
    """By file name: its digest as written, and while it is being replaced also that of its predecessor."""


@dataclass(frozen=True)
class OutputDirectory:
    """Only the main process may call its methods."""

    path: Path
    identity: Identity
    overwrite: bool

    @property
    def cache_path(self) -> Path:
        return self.path / ".petdino-eval"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory, raise if it has files that must not be replaced, and remove unfinished writes."""
        is_new = not any(self.path.glob("[!.]*"))
        with lock_directory(self.cache_path, f"Another run is working on {self.path}; wait, or choose another --out."):
            self._check_files()
            if is_new:  # The COCO files must not be mistaken for the labels of a dataset that contains the directory.
                (self.path / OUTPUT_MARKER).touch()
            for path in [*self.path.glob(".partial-*"), *self.cache_path.rglob(".partial-*")]:
                if path.is_file():
                    path.unlink()
            yield

    def replace_files(self, write_files: Callable[[Path], None], cache_key: str | None = None) -> None:
        """Have `write_files` fill a staging directory, move its files into place, and keep only one cache."""
        staging_path = self.cache_path / "staging"
        shutil.rmtree(staging_path, ignore_errors=True)
        staging_path.mkdir()
        write_files(staging_path)
        old_digests = self._check_files()
        new_digests = _compute_digests(staging_path)
        self._write_manifest({name: old_digests.get(name, []) + new_digests.get(name, []) for name in _OUTPUT_NAMES})
        for name in _OUTPUT_NAMES:
            if name in new_digests:
                (staging_path / name).replace(self.path / name)
            else:
                (self.path / name).unlink(missing_ok=True)
        self._write_manifest(new_digests)
        for path in self.cache_path.iterdir():
            if path.is_dir() and path.name != cache_key:
                shutil.rmtree(path, ignore_errors=True)

    def _check_files(self) -> dict[str, list[str]]:
        """Return the digests of the present output files."""
        digests = _compute_digests(self.path)
        if self.overwrite or not digests:
            return digests
        manifest = self._read_manifest()
        advice = "choose another --out, or replace it with --overwrite"
        for name, (digest,) in digests.items():
            if name not in manifest.digests:
                raise PetDinoError(f"{self.path / name} is not known to be from this evaluation; {advice}.")
            if digest not in manifest.digests[name]:
                raise PetDinoError(f"{self.path / name} has been edited since it was written; {advice}.")
        if differences := ", ".join(self.identity.list_differences(manifest.identity)):
            raise PetDinoError(f"{self.path} holds another evaluation, which differs in {differences}; {advice}.")
        return digests

    def _read_manifest(self) -> _Manifest:
        try:
            manifest = _Manifest.model_validate_json((self.path / _MANIFEST_NAME).read_bytes())
        except FileNotFoundError, ValidationError:
            return _Manifest()
        check_format_version(self.path / _MANIFEST_NAME, manifest.format_version, FORMAT_VERSION)
        return manifest

    def _write_manifest(self, digests: dict[str, list[str]]) -> None:
        staged_path = self.cache_path / "staging" / _MANIFEST_NAME
        staged_path.write_text(json.dumps(_Manifest(identity=self.identity, digests=digests).model_dump()))
        staged_path.replace(self.path / _MANIFEST_NAME)


def _compute_digests(directory: Path) -> dict[str, list[str]]:
    return {name: [compute_file_digest(directory / name)] for name in _OUTPUT_NAMES if (directory / name).exists()}
