"""A class bank: visual prompts, made once from examples and used on any image."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from petdino_core.errors import PetDinoError, UsageError
from petdino_core.files import check_format_version, get_cache_directory, get_relative_path, write_atomically
from petdino_core.structures.estimate import Estimate
from petdino_core.structures.marks import Mark

FORMAT = "petdino-bank"
VERSION = 3
"""Version 1 stores absolute paths, and version 2 relative ones. Only a bank with an adaptation is version 3."""
_TENSORS = ("vectors", "labels", "sources", "negatives", "negative_sources", "fitted", "box_fit")
_ADAPTATION_PREFIX = "adaptation."


@dataclass(frozen=True)
class ExampleRecord:
    """The metadata of an example image. A bank stores no pixels."""

    name: str
    path: str | None
    """Where to read it again when the bank is refitted. It is absolute, except in the bank's file."""
    digest: str
    """A hash of the pixels."""
    marks: tuple[Mark, ...]


class Adaptation(BaseModel, frozen=True, arbitrary_types_allowed=True):
    """Stages that were trained on the examples, and that refine the detections of a bank's prompts."""

    method: str
    """The name of a plugin in `petdino.adaptations`."""
    labels: tuple[int, ...] = Field(min_length=1)
    """The classes that it was trained on, in ascending order. The detections of others are not refined."""
    prompt_thresholds: dict[int, Annotated[float, Field(ge=0, le=1)]] = {}
    """By label, the thresholds of those classes for the prompts' own scores."""
    tensors: dict[str, Tensor] = Field({}, exclude=True, repr=False)

    def compute_digest(self) -> str:
        digest = hashlib.sha256(repr((self.method, self.labels)).encode())
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].numpy().tobytes())
        return digest.hexdigest()


class _Description(BaseModel):
    """Everything in a bank's file but its tensors."""

    class_names: tuple[str, ...]
    model: str
    fingerprint: str
    origins: tuple[ExampleRecord, ...]
    tile: Annotated[int, Field(ge=0)]
    thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]]
    estimate: Estimate | None
    notes: tuple[str, ...]
    skipped: tuple[str, ...]
    is_tile_automatic: bool = Field(False, exclude_if=lambda value: not value)
    adaptation: Adaptation | None = Field(None, exclude_if=lambda value: not value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bank:
    class_names: tuple[str, ...]
    """In the source's order, classes without an example included."""
    model: str
    """The `--model` that made it: a name, a Hub id or a path."""
    fingerprint: str
    """The fingerprint of that model's weights."""
    origins: tuple[ExampleRecord, ...] = field(repr=False)
    vectors: Tensor = field(repr=False)
    """[E, D] one for each example: the boxes of one class in one image."""
    labels: Tensor = field(repr=False)
    """[E] each example's class."""
    sources: Tensor = field(repr=False)
    """[E] each example's index in `origins`."""
    negatives: Tensor = field(repr=False)
    """[N, D] one for each box marked "not this"."""
    negative_sources: Tensor = field(repr=False)
    """[N] each negative's index in `origins`."""
    tile: int = 0
    """The side in pixels of the tiles that the examples were encoded in, or 0 for whole images."""
    is_tile_automatic: bool = False
    """Whether `tile` was chosen from the examples, and not by the user."""
    fitted: Tensor | None = field(default=None, repr=False)
    """[C, D] prompts that replace the means."""
    box_fit: Tensor | None = field(default=None, repr=False)
    """[F + 1, 5] from a candidate's features to a correction of its box."""
    adaptation: Adaptation | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """By class name. Other classes use the model's default."""
    estimate: Estimate | None = None
    notes: tuple[str, ...] = ()
    """Warnings from extraction, one sentence each."""
    skipped: tuple[str, ...] = ()
    """The error message of each unreadable example image."""

    @cached_property
    def prompted_labels(self) -> Tensor:
        """[C] the labels of the classes that have an example."""
        return self.labels.unique()

    @cached_property
    def means(self) -> Tensor:
        """[C, D] the paper's prompt for each of `prompted_labels`."""
        sums = self.vectors.new_zeros(len(self.class_names), self.vectors.shape[1])
        sums.index_add_(0, self.labels, self.vectors)
        return sums[self.prompted_labels] / self.labels.bincount()[self.prompted_labels, None]

    @property
    def prompts(self) -> Tensor:
        """[C, D] one for each of `prompted_labels`."""
        return self.means if self.fitted is None else self.fitted

    @property
    def kind(self) -> Literal["plain", "fitted", "adapted"]:
        if self.adaptation:
            return "adapted"
        return "plain" if self.fitted is None else "fitted"

    @property
    def is_plain_mean(self) -> bool:
        """Whether it is the paper's plain mean: no fit, tiles or negatives. Other banks need `detect_batch`."""
        return self.kind == "plain" and not self.tile and not len(self.negatives)

    @property
    def missing(self) -> list[str]:
        """The classes without an example, which are never detected."""
        prompted = set(self.prompted_labels.tolist())
        return [name for label, name in enumerate(self.class_names) if label not in prompted]

    def count_examples(self) -> np.ndarray:
        """Return the number of example images of each of `class_names`."""
        return self.labels.bincount(minlength=len(self.class_names)).numpy()

    def summarize_classes(self) -> list[dict[str, Any]]:
        """Return each class's example counts, threshold and held-out metrics. An absent value is None."""
        boxes = Counter[str]()
        for label, source in zip(self.labels.tolist(), self.sources.tolist(), strict=True):
            name = self.class_names[label]
            boxes[name] += sum(mark.name == name for mark in self.origins[source].marks)
        metrics = {name: astuple(row) for name, row in self.estimate.classes.items()} if self.estimate else {}
        return [
            {"name": name, "images": image_count, "boxes": boxes[name], "threshold": self.thresholds.get(name)}
            | dict(zip(("precision", "recall", "AP50"), metrics.get(name, [None] * 3), strict=True))
            for name, image_count in zip(self.class_names, self.count_examples().tolist(), strict=True)
        ]

    def describe(self) -> dict[str, Any]:
        """Return everything but the tensors, as JSON values."""
        description = self._make_description().model_dump(mode="json")
        return {"kind": self.kind, "classes": self.summarize_classes(), **description}

    def with_thresholds(self, thresholds: Mapping[str, float]) -> Bank:
        """Return a copy with the thresholds of these classes replaced."""
        for name, threshold in thresholds.items():
            if name not in self.class_names:
                raise UsageError(f"The bank has no class {name!r} to set a threshold for.")
            if not 0 <= threshold <= 1:
                raise UsageError(f"The threshold of {name!r} must be from 0 to 1, not {threshold}.")
        return replace(self, thresholds={**self.thresholds, **thresholds})

    def remove_adaptation(self) -> Bank:
        """Return the plain or fitted bank of the prompts alone, with their own thresholds and no estimate."""
        if self.adaptation is None:
            return self
        adapted_names = {self.class_names[label] for label in self.adaptation.labels}
        thresholds = {name: value for name, value in self.thresholds.items() if name not in adapted_names}
        thresholds |= {self.class_names[label]: value for label, value in self.adaptation.prompt_thresholds.items()}
        return replace(self, adaptation=None, thresholds=thresholds, estimate=None, notes=())

    def exclude_images(self, digests: Container[str]) -> Bank:
        """Return the plain bank of the example images that are not in `digests`."""
        is_kept = torch.tensor([origin.digest not in digests for origin in self.origins])
        rows, negative_rows = is_kept[self.sources], is_kept[self.negative_sources]
        columns = {name: getattr(self, name)[rows] for name in ("vectors", "labels", "sources")}
        columns |= {name: getattr(self, name)[negative_rows] for name in ("negatives", "negative_sources")}
        return replace(self, **columns, fitted=None, box_fit=None, adaptation=None, thresholds={}, estimate=None)

    def check_fingerprint(self, fingerprint: str, model_name: str) -> None:
        """Reject a detector with other weights, for which these vectors are meaningless."""
        if fingerprint != self.fingerprint:
            raise PetDinoError(
                f"The bank belongs to other weights ({self.model}, {self.fingerprint[:8]}) than these "
                f"({model_name}, {fingerprint[:8]}); give that --model, or run extract-prompts again."
            )

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        check_destination(Path(path), overwrite)
        directory = Path(path).parent.resolve()
        description = _make_paths_relative(self._make_description(), directory)
        tensors = {name: getattr(self, name).contiguous() for name in _TENSORS if getattr(self, name) is not None}
        if self.adaptation:
            tensors |= {_ADAPTATION_PREFIX + name: x.contiguous() for name, x in self.adaptation.tensors.items()}
        # As a tensor, since the origins of thousands of classes would outgrow a safetensors header.
        tensors["description"] = torch.frombuffer(bytearray(description.model_dump_json().encode()), dtype=torch.uint8)
        header = {"format": FORMAT, "version": str(VERSION if self.adaptation else 2), "model": description.model}
        with write_atomically(Path(path), durable=True) as temporary_path:
            temporary_path.write_bytes(save(tensors, header | {"fingerprint": self.fingerprint}))
        with suppress(OSError), write_atomically(_get_location_file(description)) as temporary_path:
            temporary_path.write_bytes(os.fsencode(directory))

    @classmethod
    def load(cls, path: str | Path) -> Bank:
        bank, version = _read_file(path)
        description = bank._make_description()
        directories = [Path(path).resolve().parent]
        with suppress(OSError):
            directories.append(Path(os.fsdecode(_get_location_file(description).read_bytes())))
        model = bank.model
        # In version 1, a relative model path starts from the working directory.
        if Path(model).is_absolute() or (version > 1 and model.startswith(".")):
            model = str(_locate_directory(Path(model), [""], directories))
        return replace(bank, model=model, origins=_locate_images(bank.origins, directories))

    def _is_consistent(self) -> bool:
        return (
            len(self.vectors) == len(self.labels) == len(self.sources) > 0
            and int(self.sources.max()) < len(self.origins)
            and self.prompts.shape == self.means.shape
            and all(tensor.isfinite().all() for tensor in (self.prompts, self.negatives))
            and (self.adaptation is None or self._is_valid_adaptation(self.adaptation))
        )

    def _is_valid_adaptation(self, adaptation: Adaptation) -> bool:
        labels = set(adaptation.labels)
        return (
            list(adaptation.labels) == sorted(labels)
            and set(range(len(self.class_names))) >= labels >= adaptation.prompt_thresholds.keys()
            and all(tensor.isfinite().all() for tensor in adaptation.tensors.values())
        )

    def _make_description(self) -> _Description:
        return _Description(**{name: getattr(self, name) for name in _Description.model_fields})


def describe_file(path: str | Path) -> dict[str, Any]:
    """Return `Bank.describe` with the paths as the file stores them."""
    return _read_file(path)[0].describe()


def check_destination(path: Path, overwrite: bool) -> None:
    """Reject a directory, or an existing file unless `overwrite`. Commands also call this before extraction."""
    if path.is_dir():
        raise UsageError(f"{path} is a directory; a bank is one file, such as {path / 'bank.safetensors'}.")
    if path.exists() and not overwrite:
        raise PetDinoError(f"{path} exists; give --overwrite to replace it.")


def correct_boxes(boxes: Tensor, features: Tensor, box_fit: Tensor) -> Tensor:
    """Move each side of boxes [..., 4] by the fraction of the box that `box_fit` predicts from features [..., F]."""
    shifts, log_scales = (features @ box_fit[:-1] + box_fit[-1]).split(4, -1)
    sizes = (boxes[..., 2:] - boxes[..., :2]).tile(2)
    return boxes + (shifts * log_scales.exp().clamp(max=1)).clamp(-0.45, 0.45) * sizes


def _read_file(path: str | Path) -> tuple[Bank, int]:
    """Return the bank with its paths unresolved, and the format version."""
    if not Path(path).is_file():
        raise PetDinoError(f"{path}: no such bank file; make one with petdino extract-prompts.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise ValueError("another kind of safetensors file")
            check_format_version(path, int(header["version"]), VERSION)
            description = _Description.model_validate_json(file.get_tensor("description").numpy().tobytes())
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        for name, tensor in tensors.items():
            if description.adaptation and name.startswith(_ADAPTATION_PREFIX):
                description.adaptation.tensors[name.removeprefix(_ADAPTATION_PREFIX)] = tensor
        bank = Bank(**dict(description), **{name: tensors[name] for name in _TENSORS if name in tensors})
        if not bank._is_consistent():
            raise ValueError("inconsistent tensors")
        return bank, int(header["version"])
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise PetDinoError(f"{path} is not a bank, or is damaged; make one with petdino extract-prompts.") from error


def _make_paths_relative(description: _Description, directory: Path) -> _Description:
    """A model's path then starts with a dot, which distinguishes it from a name or a Hub id."""

    def make_relative(path: str) -> str:
        routes = [get_relative_path(route, directory) for route in (Path(path).absolute(), Path(path).resolve())]
        return min(routes, key=lambda route: route.count("../"))

    model = description.model
    if Path(model).is_absolute() or model.startswith("."):
        model = make_relative(model)
        model = model if model.startswith(".") or Path(model).is_absolute() else f"./{model}"
    origins = []
    for record in description.origins:
        name = Path(record.name).name if Path(record.name).is_absolute() else record.name
        origins.append(replace(record, name=name, path=record.path and make_relative(record.path)))
    return description.model_copy(update={"model": model, "origins": tuple(origins)})


def _get_location_file(description: _Description) -> Path:
    """Return the cache file that names the directory where a bank was saved, for a bank moved without its job."""
    return get_cache_directory() / "banks" / hashlib.sha256(description.model_dump_json().encode()).hexdigest()[:24]


def _locate_images(records: Sequence[ExampleRecord], directories: Sequence[Path]) -> tuple[ExampleRecord, ...]:
    names_by_parent = defaultdict(list)
    for path in (Path(record.path) for record in records if record.path):
        names_by_parent[path.parent].append(path.name)
    located = {parent: _locate_directory(parent, names[:16], directories) for parent, names in names_by_parent.items()}

    def locate_image(path: Path) -> str:
        return str(located[path.parent] / path.name)

    return tuple(replace(record, path=record.path and locate_image(Path(record.path))) for record in records)


def _locate_directory(stored: Path, names: Sequence[str], directories: Sequence[Path]) -> Path:
    """Return the first location of `stored` that has one of `names`, or else its location from the bank's directory.

    After each of `directories`, it tries ever shorter tails of `stored` from the bank's directory and its ancestors.
    """
    parts = [part for part in stored.parts if part not in ("..", stored.anchor)]
    roots = [directories[0], *directories[0].parents]
    candidates = [Path(os.path.normpath(directory / stored)) for directory in directories]
    candidates += [root.joinpath(*parts[start:]) for start in range(len(parts)) for root in roots]
    return next((path for path in candidates if any((path / name).exists() for name in names)), candidates[0])
