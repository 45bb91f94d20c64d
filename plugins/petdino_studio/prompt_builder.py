"""Converts the project's classes and marks to `Prompts`."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from petdino_core import Bank, Detector, Example, Mark, Prompts
from petdino_core.files import get_file_signature
from petdino_core.inference import ImageHandle
from petdino_core.progress import ProgressTracker
from petdino_studio.bank_editing import merge_banks, rename_classes
from petdino_studio.image_cache import ImageCache
from petdino_studio.label_merging import find_overlaps
from petdino_studio.project_state import FitRecord, MarkKind, ProjectState, compute_key, get_file_digest

MAX_FITTED_IMAGES = 48
"""Images with only accepted boxes join the example images in a fit, up to this total."""
_PROMPT_KINDS: Set[MarkKind] = {"example", "not"}
_FITTED_KINDS: Set[MarkKind] = {"example", "not", "accepted"}

type MarksByImage = dict[Path, tuple[Mark, ...]]


class PromptBuilder:
    """Caches the latest prompts. A class without an example is detected by name, if the model takes text."""

    def __init__(
        self,
        detector: Detector,
        image_paths: Mapping[str, Path],
        image_cache: ImageCache,
        work_directory: Path,
        forced_tile_size: int | None,
    ) -> None:
        self._detector = detector
        self._image_paths = image_paths
        self._image_ids: dict[Path | None, str] = {path: image_id for image_id, path in image_paths.items()}
        self._image_cache = image_cache
        self._work_directory = work_directory
        self._forced_tile_size = forced_tile_size
        self._load_bank = lru_cache(2)(Bank.load)
        self._lock = threading.Lock()
        self._cache_key: object = None
        self._cached_prompts: Prompts | None = None
        self._first_examples: MarksByImage = {}
        self._chosen_tile_size = 0

    def get_prompts(self, state: ProjectState) -> Prompts | None:
        """Return None if there is nothing to detect."""
        with self._lock:
            cache_key = self._compute_examples_key(state), state.fit, state.class_names
            if cache_key != self._cache_key:
                self._cached_prompts = self._build_prompts(state)
                self._cache_key = cache_key
            return self._cached_prompts

    def get_opened_bank(self, state: ProjectState) -> Bank | None:
        return self._load_bank(self._get_bank_path(state.bank_key)) if state.bank_key else None

    def add_bank(self, state: ProjectState, bank: Bank) -> Bank:
        """Return the opened bank with the examples of `bank` added."""
        bank.check_fingerprint(self._detector.fingerprint, self._detector.name)
        opened_bank = self.get_opened_bank(state)
        return merge_banks(opened_bank, bank) if opened_bank else bank

    def store_bank(self, bank: Bank) -> str:
        """Copy `bank` into the work directory, and return its value for `ProjectState.bank_key`."""
        bank_key = compute_key((self._detector.prepare(bank=bank).fingerprint, bank.thresholds))
        bank.save(self._get_bank_path(bank_key), overwrite=True)
        return bank_key

    def fit_bank(self, state: ProjectState, progress: ProgressTracker) -> tuple[Bank, FitRecord]:
        """Fit a bank to the examples and the accepted boxes, and return it with its value for `ProjectState.fit`."""
        marks = self._collect_marks(state, _FITTED_KINDS)
        example_paths = self._collect_example_marks(state).keys()
        other_paths = [path for path in marks if path not in example_paths]
        paths = [*example_paths, *other_paths[: max(0, MAX_FITTED_IMAGES - len(example_paths))]]
        examples = [
            Example(path, self._add_bank_marks(state, self._detector.open(path), marks[path])) for path in paths
        ]
        prompts = self.get_prompts(state)
        bank = self._make_bank(
            state, examples, fit=True, tile=prompts.tile_size if prompts else None, progress=progress
        )
        done_paths = {path for image_id, path in self._image_paths.items() if state.get_annotations(image_id).done}
        partial_count = sum(any(mark.name for mark in marks[path]) for path in paths if path not in done_paths)
        if bank.estimate and partial_count:
            note = (
                f"Accuracy is not estimated: {partial_count} of the {len(paths)} images may have objects without a "
                'box, which would count as false positives. Finish them with "Accept all", and fit again.'
            )
            bank = replace(bank, estimate=None, notes=(note, *bank.notes))
        with self._lock:
            for previous_path in self._work_directory.glob("fitted-*.safetensors"):
                previous_path.unlink()
            fit = self._make_fit_record(state, self._compute_file_key(state), bank)
            bank.save(self._get_fitted_path(fit.file_key))
            self._load_bank.cache_clear()
            self._cache_key = None
        return bank, fit

    def find_unrecorded_fit(self, state: ProjectState) -> FitRecord | None:
        """Return the record of a fit by the first release, which identified it by its file name alone."""
        file_key = self._compute_file_key(state)
        path = self._get_fitted_path(file_key)
        return self._make_fit_record(state, file_key, self._load_bank(path)) if path.exists() else None

    def _make_fit_record(self, state: ProjectState, file_key: str, bank: Bank) -> FitRecord:
        class_ids = {name: class_id for class_id, name in state.class_names.items() if name in bank.class_names}
        return FitRecord(file_key=file_key, examples_key=self._compute_examples_key(state), class_ids=class_ids)

    def _load_fitted_bank(self, state: ProjectState) -> Bank | None:
        """Return the fitted bank with its classes' current names, unless the examples have changed."""
        fit = state.fit
        if not fit or fit.examples_key != self._compute_examples_key(state):
            return None
        path = self._get_fitted_path(fit.file_key)
        if not path.exists() or not state.class_names.keys() >= set(fit.class_ids.values()):
            return None
        bank = self._load_bank(path)
        new_names = {name: state.class_names[class_id] for name, class_id in fit.class_ids.items()}
        return rename_classes(bank, {name: new_names.get(name, name) for name in bank.class_names})

    def _build_prompts(self, state: ProjectState) -> Prompts | None:
        bank = self._build_bank(state)
        text_names = []
        if "text" in self._detector.prompt_kinds:
            visual_names = set(bank.class_names) - set(bank.missing) if bank else set()
            text_names = [name for name in state.class_names.values() if name not in visual_names]
        return self._detector.prepare(text_names, bank, tile=self._forced_tile_size) if text_names or bank else None

    def _build_bank(self, state: ProjectState) -> Bank | None:
        marks = self._collect_example_marks(state)
        self._image_cache.example_paths = set(marks)
        if fitted_bank := self._load_fitted_bank(state):
            return fitted_bank
        if base := self.get_opened_bank(state):
            return self._embed_marks(state, marks, self._forced_tile_size) if marks else base
        if not any(mark.name for image_marks in marks.values() for mark in image_marks):
            return None
        return self._embed_marks(state, marks, self._choose_tile_size(state, marks))

    def _choose_tile_size(self, state: ProjectState, marks: MarksByImage) -> int:
        """Use only each class's first example, so that further boxes never invalidate the cached encodings."""
        if self._forced_tile_size is not None:
            return self._forced_tile_size
        first_examples = _select_first_examples(marks)
        if first_examples != self._first_examples:
            tile_size = self._embed_marks(state, first_examples, None).tile
            if self._chosen_tile_size not in (0, tile_size):
                self._image_cache.evict_images(keep_count=0)
            self._first_examples = first_examples
            self._chosen_tile_size = tile_size
        return self._chosen_tile_size

    def _embed_marks(self, state: ProjectState, marks: MarksByImage, tile_size: int | None) -> Bank:
        with self._image_cache.lock_examples(marks) as handles:
            pairs = zip(handles, marks.values(), strict=True)
            examples = (Example(image, self._add_bank_marks(state, image, own_marks)) for image, own_marks in pairs)
            return self._make_bank(state, examples, tile=tile_size)

    def _make_bank(self, state: ProjectState, examples: Iterable[Example], **options: Any) -> Bank:
        """Naming the opened bank's classes makes each example's marks replace all of its boxes on that image."""
        base = self.get_opened_bank(state)
        class_names = base.class_names if base else ()
        return self._detector.require_promptable().make_bank(examples, class_names, base=base, **options)

    def _add_bank_marks(self, state: ProjectState, image: ImageHandle, marks: Sequence[Mark]) -> Sequence[Mark]:
        """Add the opened bank's boxes on `image` to `marks`, except those that the user overrides."""
        bank = self.get_opened_bank(state)
        if bank is None:
            return marks
        bank_marks = {origin.digest: origin.marks for origin in bank.origins}.get(image.digest, ())
        own_boxes = [mark.box for mark, _ in state.get_marks(self._image_ids[image.path])]
        overlaps = find_overlaps([mark.box for mark in bank_marks], own_boxes)
        return [*(mark for mark, is_overlapped in zip(bank_marks, overlaps, strict=True) if not is_overlapped), *marks]

    def _collect_example_marks(self, state: ProjectState) -> MarksByImage:
        marks = self._collect_marks(state, _PROMPT_KINDS)
        if not state.bank_key:
            return marks
        # An opened data set's boxes are accepted marks, which override their copies in the bank.
        all_marks = self._collect_marks(state, _FITTED_KINDS)
        return {path: all_marks[path] for path in marks}

    def _collect_marks(self, state: ProjectState, kinds: Set[MarkKind]) -> MarksByImage:
        marks_by_image = {}
        for image_id in state.annotations:
            path = self._image_paths.get(image_id)
            marks = [Mark(name, mark.box, mark.crowd) for mark, name in state.get_marks(image_id) if mark.kind in kinds]
            if marks and path and path.exists():
                marks_by_image[path] = tuple(marks)
        return marks_by_image

    def _get_bank_path(self, bank_key: str) -> Path:
        return self._work_directory / f"bank-{bank_key}.safetensors"

    def _get_fitted_path(self, file_key: str) -> Path:
        return self._work_directory / f"fitted-{file_key}.safetensors"

    def _compute_examples_key(self, state: ProjectState) -> str:
        """Hash all that determines the unfitted bank, except the names of classes and the order of marks."""
        examples = []
        for path in self._collect_marks(state, _PROMPT_KINDS):
            marks = [mark for mark, _ in state.get_marks(self._image_ids[path])]
            marks = marks if state.bank_key else [mark for mark in marks if mark.kind in _PROMPT_KINDS]
            rows = sorted((mark.kind, mark.class_id or "", mark.box, mark.crowd) for mark in marks)
            examples.append((get_file_digest(path), rows))
        model = self._detector.fingerprint, self._detector.configuration
        return compute_key((model, self._forced_tile_size, state.bank_key, sorted(examples)))

    def _compute_file_key(self, state: ProjectState) -> str:
        """Any change to the hashed repr orphans the fits that the first release stored."""
        examples = [(_get_size_and_mtime(path), marks) for path, marks in self._collect_example_marks(state).items()]
        return compute_key((self._detector.fingerprint, self._forced_tile_size, state.bank_key, examples))


def _get_size_and_mtime(path: Path) -> tuple[int, ...] | None:
    signature = get_file_signature(path)
    return tuple(signature[:2]) if signature else None


def _select_first_examples(marks: MarksByImage) -> MarksByImage:
    seen_names: set[str] = set()
    selected: MarksByImage = defaultdict(tuple)
    for path, image_marks in marks.items():
        for mark in image_marks:
            if mark.name and mark.name not in seen_names:
                seen_names.add(mark.name)
                selected[path] += (mark,)
    return selected
