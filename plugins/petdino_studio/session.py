"""The operations behind the HTTP API, for one detector and one directory of images."""

import os
import re
import shlex
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from petdino_core import Bank, Detector, PetDinoError, Prompts, open_dataset
from petdino_core.labelling import (
    FORMATS,
    DetectionRun,
    Inputs,
    Segmenter,
    UserAnnotations,
    is_run_directory,
    read_own_labels,
    read_run,
)
from petdino_core.progress import ProgressTracker
from petdino_core.visualization import PALETTE
from petdino_select import select_images
from petdino_studio.image_cache import ImageCache
from petdino_studio.jobs import JobRunner
from petdino_studio.label_merging import add_classes, add_labels
from petdino_studio.label_sync import LabelSynchronizer
from petdino_studio.operations import Operation, SetBank, SetThreshold
from petdino_studio.project import Project
from petdino_studio.project_state import ProjectState, compute_key
from petdino_studio.prompt_builder import PromptBuilder

MIN_SCORE = 0.01
"""The page receives every detection down to this score, and applies the thresholds itself."""

type JsonObject = dict[str, Any]


class Session:
    def __init__(
        self,
        detector: Detector,
        inputs: Inputs,
        project: Project,
        tile_size: int | None = None,
        segmenter: Segmenter | None = None,
    ) -> None:
        self.detector = detector
        self.segmenter = segmenter
        self.inputs = inputs
        self.project = project
        self.project_id = compute_key((str(inputs.root.resolve()), str(project.directory.resolve())))
        """A page sends it with its requests, so that a studio on other directories rejects them."""
        self.jobs = JobRunner()
        self._image_names = {compute_key(name): name for name in sorted(inputs.names, key=_get_natural_sort_key)}
        self.image_paths = {image_id: inputs.root / name for image_id, name in self._image_names.items()}
        """By image id, in display order."""
        self._tile_size = tile_size
        self._image_cache = ImageCache(detector)
        self._prompt_builder = PromptBuilder(
            detector, self.image_paths, self._image_cache, project.directory, tile_size
        )
        self._foreground_executor = ThreadPoolExecutor(1, "studio-foreground")
        self._prefetch_executor = ThreadPoolExecutor(1, "studio-prefetch", _lower_thread_priority)
        self._generation = 0
        """Counts detection requests. A prefetch that was queued by an earlier request is skipped."""
        self.label_synchronizer = LabelSynchronizer(project, inputs.root, self._image_names)
        with project.edit_state() as state:
            state.fit = state.fit or self._prompt_builder.find_unrecorded_fit(state)

    def close(self) -> None:
        self.jobs.cancel()
        self._generation += 1
        self._prefetch_executor.shutdown()
        self._foreground_executor.shutdown()

    def get_overview(self) -> JsonObject:
        changes = self.apply_operations([], since_revision=-1)
        state = self.project.state
        directory_name = self.inputs.root.name
        return {
            "project_id": self.project_id,
            "directory_name": directory_name,
            "images": [
                {"id": image_id, "name": os.fsencode(name).decode(errors="replace")}
                for image_id, name in self._image_names.items()
            ],
            "model": {"name": self.detector.name, "prompt_kinds": sorted(self.detector.prompt_kinds)},
            "palette": PALETTE,
            "has_masks": self.segmenter is not None,
            "formats": list(FORMATS),
            "bank_path": str(Path(f"{directory_name}.safetensors").absolute()),
            "run_directory": state.run_directory or str(Path(f"{directory_name}-labels").absolute()),
            "project": changes["project"],
            "job": self.jobs.status,
        }

    def apply_operations(self, operations: Sequence[Operation], since_revision: int) -> JsonObject:
        """Apply a page's edits, and return all changes since the revision that it shows."""
        is_changed = self.project.apply_operations(operations)
        store_error = None
        try:
            self.label_synchronizer.synchronize_labels()
        except (PetDinoError, OSError) as error:  # The edits are in work.json, and the next request tries again.
            store_error = f"The reviewed labels in {self.project.state.run_directory} were not updated: {error}"
        changes = self.project.get_changes(since_revision)
        has_remote_edits = changes["revision"] != since_revision + is_changed
        return {"project": changes, "has_remote_edits": has_remote_edits, "store_error": store_error}

    def detect_image(self, image_id: str, neighbour_ids: Sequence[str]) -> JsonObject:
        """Return an image's detections and a summary of the prompts, and start prefetching its neighbours."""
        state = self.project.state
        self._generation += 1
        # This comes first so that the encodings made for the image's examples are cached.
        with suppress(PetDinoError):
            self._image_cache.mark_as_recent(self.image_paths[image_id])
        prompts = self._prompt_builder.get_prompts(state)
        response: JsonObject = {"detections": [], "prompts": self._summarize_prompts(state, prompts), "error": None}
        try:
            if prompts:
                response["detections"] = self._get_detection_records(image_id, state, prompts)
        except PetDinoError as error:  # The page still needs the prompts, to enable Fit, Save bank and Run folder.
            response["error"] = str(error)
        self._schedule_prefetch(image_id, neighbour_ids, prompts)
        return response

    def save_bank(self, path: Path, overwrite: bool) -> str:
        """Save the current bank, and return the command that reproduces the page's detections with it."""
        state = self.project.state
        prompts = self._prompt_builder.get_prompts(state)
        if prompts is None or prompts.bank is None:
            raise PetDinoError("A bank needs at least one example box; draw one first.")
        if path.suffix != ".safetensors":
            raise PetDinoError(f"The bank's file name {path.name!r} must end in .safetensors.")
        thresholds = {name: value for name, value in state.thresholds.items() if name in prompts.bank.class_names}
        prompts.bank.with_thresholds(thresholds).save(path, overwrite)
        arguments = ["petdino", "detect", str(self.inputs.root), "--bank", str(path)]
        arguments += [f"--text={name}" for name in prompts.names]
        if prompts.forced_tile_size == 0:
            arguments.append("--tile=0")
        return shlex.join([*arguments, "--out", "labels"])

    def open_bank(self, location: str, progress: ProgressTracker) -> JsonObject:
        """Add a bank file, or a dataset's examples, to the opened bank. A dataset's boxes become accepted marks."""
        labels: dict[str, UserAnnotations] = {}
        if location.endswith(".safetensors"):
            bank = self._prompt_builder.add_bank(self.project.state, Bank.load(location))
        else:
            dataset = open_dataset(location, progress=progress)
            base = self._prompt_builder.get_opened_bank(self.project.state)
            bank = self.detector.require_promptable().extract_prompts(dataset, base=base, progress=progress)
            labels = read_own_labels(dataset, self.inputs)
        bank_key = self._prompt_builder.store_bank(bank)

        with self.project.edit_state() as state:
            operations = [*add_classes(state, bank.class_names), SetBank(value=bank_key, previous=state.bank_key)]
            state.bank_key = bank_key
            for image_name, image_labels in labels.items():
                operations += add_labels(state, compute_key(image_name), image_labels)
        notes = [f"Its boxes are shown on {len(labels):,} of this folder's images."] if labels else []
        return {"notes": [*notes, *_describe_bank(bank)], "operations": [item.model_dump() for item in operations]}

    def fit_bank(self, progress: ProgressTracker) -> JsonObject:
        """Fit a bank, and clear the user's thresholds so that the fitted ones apply."""
        bank, fit = self._prompt_builder.fit_bank(self.project.state, progress)
        fitted_ids = {class_id for name, class_id in fit.class_ids.items() if name in bank.thresholds}
        with self.project.edit_state() as state:
            state.fit = fit
            operations = [
                SetThreshold(class_id=item.id, value=None, previous=item.threshold)
                for item in state.classes
                if item.id in fitted_ids and item.threshold is not None
            ]
            for operation in operations:
                operation.apply_to(state)
        return {"notes": _describe_bank(bank), "operations": [item.model_dump() for item in operations]}

    def run_detection(
        self, output_directory: Path, formats: Sequence[str], overwrite: bool, progress: ProgressTracker
    ) -> JsonObject:
        """Detect in every image. The run takes the user's marks from its store of reviewed labels."""
        self._require_prompts(self.project.state)
        restart = overwrite or str(output_directory) == self.project.state.run_directory
        run = DetectionRun(self.inputs, output_directory, formats=formats, overwrite=overwrite, restart=restart)
        if restart or not is_run_directory(output_directory):
            self.label_synchronizer.attach_run(output_directory)

        def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
            # An existing run reports progress only after checking that its results are from the same prompts.
            self.label_synchronizer.attach_run(output_directory)
            return progress(items, description, total)

        state = self.project.state
        prompts = self._require_prompts(state)
        thresholds = {name: value for name, value in state.thresholds.items() if name in prompts.class_names}
        summary = run.detect(prompts, thresholds, track_progress, segmenter=self.segmenter)
        notes = [
            f"Processed {summary.image_count:,} of {len(self.image_paths):,} images ({summary.reviewed_count:,} done).",
            f"{output_directory} now contains {', '.join(run.outputs)}.",
            *(f"{output} is outdated: it has been edited, so it was not updated." for output in run.outdated_outputs),
            *(f"Skipped {skipped.name}: {skipped.reason}." for skipped in summary.skipped),
        ]
        return {"counts": list(summary.counts.items()), "notes": notes}

    def rank_images(self, progress: ProgressTracker) -> JsonObject:
        """Order the images that are not done as `petdino select` orders the last run, or else the directory."""
        state = self.project.state
        run = None
        with suppress(PetDinoError):  # The directory may hold no finished run.
            run = read_run(state.run_directory) if state.run_directory else None
        notes = (
            [] if run else ['The images are ranked by appearance alone. After "Run folder", uncertainty counts too.']
        )
        root = (run or self).inputs.root.resolve()
        image_ids = {self.inputs.root.resolve() / name: image_id for image_id, name in self._image_names.items()}
        names = select_images(self.detector, run or self.inputs, progress=progress).names
        ranked_ids = filter(None, (image_ids.get(root / name) for name in names))
        return {"ranked_ids": [key for key in ranked_ids if not state.get_annotations(key).done], "notes": notes}

    def _require_prompts(self, state: ProjectState) -> Prompts:
        prompts = self._prompt_builder.get_prompts(state)
        if prompts is None:
            raise PetDinoError("There is nothing to detect; draw an example box first.")
        return prompts

    def _get_detection_records(self, image_id: str, state: ProjectState, prompts: Prompts) -> list[JsonObject]:
        detections = self._image_cache.detect_objects(self.image_paths[image_id], prompts)
        detections = detections[detections.scores >= min(MIN_SCORE, prompts.thresholds.min())]
        boxes = detections.boxes.tolist()
        overridden = state.get_labels(image_id).find_overridden(boxes)
        rows = zip(detections.names, detections.scores.tolist(), boxes, overridden, strict=True)
        return [dict(zip(("name", "score", "box", "overridden"), row, strict=True)) for row in rows]

    def _summarize_prompts(self, state: ProjectState, prompts: Prompts | None) -> JsonObject:
        summary: JsonObject = {"thresholds": {}, "text_names": [], "opened_names": [], "bank": None}
        paths = {image_id: self.image_paths.get(image_id) for image_id in state.annotations}
        summary["missing_image_ids"] = [image_id for image_id, path in paths.items() if not (path and path.exists())]
        if prompts:
            summary["thresholds"] = dict(zip(prompts.class_names, prompts.thresholds.tolist(), strict=True))
            summary["text_names"] = list(prompts.names)
            if bank := prompts.bank:
                summary["bank"] = {"kind": bank.kind, "image_count": len(bank.origins), "tile_size": bank.tile}
            if opened_bank := self._prompt_builder.get_opened_bank(state):
                summary["opened_names"] = opened_bank.class_names
        return summary

    def _schedule_prefetch(self, image_id: str, neighbour_ids: Sequence[str], prompts: Prompts | None) -> None:
        """Prefetch the current image at normal priority, and after it its neighbours at a low priority."""
        prefetch = partial(self._prefetch_image, prompts=prompts, generation=self._generation)
        current = self._foreground_executor.submit(prefetch, self.image_paths[image_id])
        self._prefetch_executor.submit(current.result)
        for path in filter(None, map(self.image_paths.get, neighbour_ids)):
            self._prefetch_executor.submit(prefetch, path)

    def _prefetch_image(self, path: Path, prompts: Prompts | None, generation: int) -> None:
        if generation != self._generation:
            return
        with suppress(PetDinoError):  # It is reported when the user opens the image.
            if prompts:
                self._image_cache.detect_objects(path, prompts)
            else:
                self._image_cache.encode_image(path, self._tile_size or 0)


def _lower_thread_priority() -> None:
    """Let requests preempt the calling thread. Only Linux has per-thread priorities.

    A higher nice value would starve the thread on a busy machine, while a request waits for its image.
    """
    if sys.platform == "linux":
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 5)


def _get_natural_sort_key(name: str) -> list[str | int]:
    """Compare runs of digits as numbers, so that `plot_2` precedes `plot_10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _describe_bank(bank: Bank) -> list[str]:
    noun = "image" if len(bank.origins) == 1 else "images"
    notes = [f"The bank is {bank.kind}, from {len(bank.origins):,} {noun}."]
    if estimate := bank.estimate:
        notes.append(f"On held-out images, in percent: precision {estimate.precision}, recall {estimate.recall}.")
    return [*notes, *bank.notes]
