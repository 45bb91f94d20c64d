"""Resumable detection over many images, in bounded memory. Every output is derived from the stored candidates."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from itertools import chain
from operator import call
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from petdino_core import distributed
from petdino_core.bank import Bank
from petdino_core.data.provenance import (
    COCO_FILE,
    DATABASE_FILE,
    DETECTIONS_FILE,
    find_manifest,
    get_manifest_path,
    read_manifest_records,
    write_manifest,
)
from petdino_core.detector import Detector
from petdino_core.distributed import share_errors
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.inference.prompts import Prompts
from petdino_core.inference.store import Database, Table, share_tables
from petdino_core.labelling.annotated_images import IMAGES_DIRECTORY, AnnotatedImages
from petdino_core.labelling.exports import AREAS_FILE, FORMATS, Export, ExportImage, format_areas_csv, get_format
from petdino_core.labelling.finished_run import add_earlier_inputs, record_run
from petdino_core.labelling.inputs import Inputs, find_images, make_unique_stems
from petdino_core.labelling.label_store import LabelStore
from petdino_core.labelling.output_directory import DIGESTS_TABLE, OutputDirectory
from petdino_core.labelling.processor import DetectionProcessor
from petdino_core.labelling.ranks import merge_shards
from petdino_core.labelling.report import Summary, write_report
from petdino_core.labelling.results import ImageResult, ResultBuilder, SkippedImage, format_counts_csv
from petdino_core.labelling.segmentation import MASKS_TABLE, MaskStore, Segmenter
from petdino_core.labelling.user_annotations import UserAnnotations
from petdino_core.progress import ProgressTracker, no_progress
lazy from petdino_core.labelling.importing import read_labels

logger = logging.getLogger(__name__)

COUNTS_FILE = "counts.csv"
REPORT_FILE = "report.html"
_RESULT_TABLES = ("candidates", DIGESTS_TABLE, "drawn", MASKS_TABLE)

type Threshold = float | Mapping[str, float] | None
"""One value for all classes, or values by class name. The default is the bank's, or else the model's."""


def detect_folder(
    detector: Detector,
    paths: str | Path | Sequence[str | Path],
    prompts: Prompts | Bank | Sequence[str],
    out: str | Path,
    *,
    threshold: Threshold = None,
    progress: ProgressTracker = no_progress,
    share_ranks: bool = False,
    segmenter: Segmenter | None = None,
    **options: Any,
) -> Summary:
    """Run `petdino detect`. `prompts` is names, a bank or `Prompts`, and `options` are those of `DetectionRun`.

    A `segmenter` adds a mask to each box. With `share_ranks`, every rank of the process group must make the same call.
    Each processes a shard of the images, and all return the same summary.
    """
    run_once: Any = distributed.run_on_main_process if share_ranks else call
    run = run_once(lambda: DetectionRun(find_images(paths), out, **options))
    return run.detect(detector.as_prompts(prompts), threshold, progress, share_ranks, segmenter)


def detect_to_stream(
    inputs: Inputs, prompts: Prompts, threshold: Threshold, stream: TextIO, progress: ProgressTracker, share_ranks: bool
) -> Summary:
    """Write the lines of detections.jsonl to `stream`, and leave nothing on disk."""
    with closing(Database(None)) as database:
        candidates, digests, *_ = map(database.open_table, _RESULT_TABLES)
        builder = ResultBuilder(prompts.class_names, resolve_thresholds(prompts, threshold), {})
        processor = DetectionProcessor(prompts, inputs.root, builder, candidates, digests)
        is_shared = share_ranks and distributed.get_world_size() > 1
        summary = _process_inputs(inputs.names, processor, None, stream, progress, is_shared)
    return distributed.broadcast(summary) if is_shared else summary


class DetectionRun:
    """Inputs and their output directory. The constructor runs every check that needs no model, and writes no output."""

    def __init__(
        self,
        inputs: Inputs,
        out: str | Path,
        *,
        formats: Sequence[str] = (),
        own_labels: Mapping[str, UserAnnotations] | None = None,
        keep_labels: Sequence[str | Path] = (),
        draw_images: bool = True,
        overwrite: bool = False,
        restart: bool = False,
    ) -> None:
        """`own_labels`, by input name, and the data sets at `keep_labels` are added to the run's reviewed labels.

        `overwrite` replaces edited outputs and drops earlier images that are not among `inputs`. `restart` discards
        the results of other prompts, weights or settings. Neither touches reviewed labels.
        """
        self._inputs = inputs
        self._directory = Path(out)
        self._overwrite = overwrite
        self._restart = restart
        self.outputs = [DETECTIONS_FILE, COUNTS_FILE, REPORT_FILE]
        if draw_images:
            self.outputs.append(IMAGES_DIRECTORY)
        self.outputs += [get_format(name).output for name in dict.fromkeys(formats)]
        self.outdated_outputs: list[str] = []
        """Earlier exports that were not requested again and have been edited. The others are updated."""
        self._check_input_overlap()
        database_path = self._directory / DATABASE_FILE
        with closing(Database(database_path if database_path.exists() else None)) as database:
            directory = OutputDirectory(self._directory, database, overwrite)
            if database.path:
                directory.restore_previous()
            for output in self.outputs:
                directory.check_output(output)
            for output in (export_format.output for export_format in FORMATS.values()):
                if (
                    output not in self.outputs
                    and directory.list_written_files(output)
                    and (self._directory / output).exists()
                ):
                    (self.outdated_outputs if directory.is_edited(output) else self.outputs).append(output)
            if not overwrite and database_path.exists():
                self._inputs = add_earlier_inputs(inputs, self._directory, database)

        prefix = inputs.root.resolve().relative_to(self._inputs.root.resolve())
        self._new_labels = {(prefix / name).as_posix(): labels for name, labels in (own_labels or {}).items()}
        self.unmatched_labels: list[str] = []
        """Images of `keep_labels` that have an input's name, but show something else."""
        if keep_labels:
            imported = read_labels(keep_labels, self._inputs, self._directory)
            self._new_labels |= imported.annotations
            self.unmatched_labels = imported.unmatched
        if self._new_labels:
            LabelStore(self._directory).check_directory()

    def detect(
        self,
        prompts: Prompts,
        threshold: Threshold = None,
        progress: ProgressTracker = no_progress,
        share_ranks: bool = False,
        segmenter: Segmenter | None = None,
    ) -> Summary:
        """Run the model on new and changed images, and rewrite every output. See `detect_folder` for the options."""
        self.outputs = [output for output in self.outputs if output != AREAS_FILE]
        if segmenter:
            self.outputs.append(AREAS_FILE)
        thresholds = resolve_thresholds(prompts, threshold)
        stems = make_unique_stems(self._inputs.names)
        is_shared = share_ranks and distributed.get_world_size() > 1
        synchronize = share_errors if is_shared else nullcontext

        def bind_tables(tables: Sequence[Table]) -> tuple[DetectionProcessor, AnnotatedImages]:
            candidates, digests, content_digests, masks = tables
            builder = ResultBuilder(prompts.class_names, thresholds, LabelStore(self._directory).load())
            mask_store = MaskStore(segmenter, masks) if segmenter else None
            processor = DetectionProcessor(prompts, self._inputs.root, builder, candidates, digests, mask_store)
            return processor, AnnotatedImages(self._directory, stems, content_digests)

        directory = None  # Only the main process opens it, and writes to `stream`.
        stream = None
        with ExitStack() as run_stack, ExitStack() as detection_stack:
            with synchronize():
                if not is_shared or distributed.is_main_process():
                    directory = self._open_directory(prompts, run_stack)
                    tables = [directory.database.open_table(name) for name in _RESULT_TABLES]
                    stream = detection_stack.enter_context(directory.open_progress_stream())
            if is_shared:
                with share_errors():
                    sharing = share_tables(directory.database if directory else None, _RESULT_TABLES)
                    shard_tables = detection_stack.enter_context(sharing)
            processor, images = bind_tables(shard_tables if is_shared else tables)
            drawing = images if IMAGES_DIRECTORY in self.outputs else None
            summary = _process_inputs(self._inputs.names, processor, drawing, stream, progress, is_shared)
            with synchronize():
                detection_stack.close()  # Merges the ranks' tables.
                if directory:  # Binding again includes the labels that were saved during the run.
                    summary = self._write_outputs(directory, summary, *bind_tables(tables))
        return distributed.broadcast(summary) if is_shared else summary

    def _check_input_overlap(self) -> None:
        directory = self._directory.resolve()
        if directory.exists() and not directory.is_dir():
            raise UsageError(f"--out {self._directory} is a file; give a directory.")
        if not (directory / DATABASE_FILE).exists() and directory in map(Path.resolve, self._inputs.directories):
            suggestion = self._directory / "petdino"
            raise UsageError(f"--out {self._directory} is an input, which is never written to; try --out {suggestion}.")
        parent_names = {name.rpartition("/")[0] for name in self._inputs.names}
        parents = {(self._inputs.root / name).resolve() for name in parent_names}
        for output in self.outputs:
            if any(parent.is_relative_to(directory / output) for parent in parents):
                raise UsageError(f"The output {self._directory / output} holds inputs; choose another --out.")

    def _open_directory(self, prompts: Prompts, stack: ExitStack) -> OutputDirectory:
        """Lock the directory until `stack` closes, and reject or discard results of other settings."""
        self._directory.mkdir(parents=True, exist_ok=True)
        database = stack.enter_context(closing(Database(self._directory / DATABASE_FILE)))
        directory = OutputDirectory(self._directory, database, self._overwrite)
        if AREAS_FILE in self.outputs:
            directory.check_output(AREAS_FILE)
        outputs = [IMAGES_DIRECTORY, *(export_format.output for export_format in FORMATS.values())]
        directory.remove_partial_files(outputs)
        stack.callback(directory.remove_partial_files, [])
        stored_settings = database.open_table("settings")
        candidates = database.open_table("candidates")
        settings = get_run_settings(prompts)
        changes = [key for key, value in settings.items() if stored_settings.get(key, value) != value]
        if changes and candidates:
            if not self._restart:
                advice = "choose another --out, or --overwrite them, which keeps the reviewed labels"
                raise PetDinoError(f"{self._directory} holds results from {changes[0]}; {advice}.")
            finished = database.open_table("finished")
            finished["run"] = {"roots": finished.get("run", {}).get("roots", [])}
            candidates.clear()
        if "another model configuration" not in stored_settings:  # The run is from 0.1.0, which misread some TIFFs.
            for path, (_, digest) in database.open_table(DIGESTS_TABLE).items():
                if path.lower().endswith((".tif", ".tiff")):
                    candidates.pop(digest, None)
        stored_settings.update(settings)
        LabelStore(self._directory).import_labels(self._inputs.root, self._new_labels)
        if IMAGES_DIRECTORY in self.outputs:
            directory.create_subdirectory(IMAGES_DIRECTORY)
        return directory

    def _write_outputs(
        self, directory: OutputDirectory, processed: Summary, processor: DetectionProcessor, images: AnnotatedImages
    ) -> Summary:
        """Stage every output and then replace the earlier ones. Return the summary with the current labels."""

        def iterate_results() -> Iterator[ImageResult]:
            return map(processor.load_result, processed.uncertainties)

        def iterate_export_images() -> Iterator[ExportImage]:
            for result in iterate_results():
                stem = images.stems[result.name]
                yield ExportImage(
                    self._inputs.root, result.name, stem, result.size, result.boxes, result.is_reviewed, result.masks
                )

        summary = Summary(processed.thresholds, skipped=processed.skipped)
        digests = {}
        drawn_names = []
        for result in iterate_results():
            summary.add_result(result)
            digests[result.name] = result.digest
            if images.get_current_paths(result):
                drawn_names.append(result.name)
        summary.reused_count = processed.reused_count

        class_names = processor.builder.class_names
        skipped = {image.name: image for image in summary.skipped}
        outcomes = (skipped.get(name) or processor.load_result(name) for name in self._inputs.names)
        directory.stage_output(DETECTIONS_FILE, [(DETECTIONS_FILE, map(ImageResult.format_line, iterate_results()))])
        directory.stage_output(COUNTS_FILE, [(COUNTS_FILE, format_counts_csv(outcomes, class_names))])
        if AREAS_FILE in self.outputs:
            directory.stage_output(AREAS_FILE, [(AREAS_FILE, format_areas_csv(iterate_export_images()))])
        write_report(directory.stage_file(REPORT_FILE), summary, processor, images)
        self._commit_with_exports(
            directory, Export(self._inputs.root, self._directory, class_names, iterate_export_images)
        )
        if AREAS_FILE not in self.outputs:
            directory.remove_file(AREAS_FILE)
        record_run(directory.database, self._inputs.root, digests, summary.thresholds, processor.predictor.name)
        images.remove_except(drawn_names)
        for output in self.outdated_outputs:
            logger.warning(f"{self._directory / output} has been edited, so it was not updated.")
        return summary

    def _commit_with_exports(self, directory: OutputDirectory, export: Export) -> None:
        formats = [export_format for export_format in FORMATS.values() if export_format.output in self.outputs]
        for output, generate_files, _, has_manifest, join_parts in formats:
            directory.stage_output(output, generate_files(export))
            if has_manifest and output != COCO_FILE:
                manifest_path = get_manifest_path(directory.get_staging_path(output))
                write_manifest(manifest_path, export.generate_manifest_records(join_parts))
        directory.check_staged_files()
        for output, _, _, has_manifest, _ in FORMATS.values():
            path = self._directory / output
            is_version_1 = (
                has_manifest and directory.list_written_files(output) and not get_manifest_path(path).exists()
            )
            if is_version_1 and (manifest := find_manifest(path)):
                write_manifest(manifest.path, manifest.records)  # Derived from the detections.jsonl being replaced.
        if COCO_FILE not in self.outputs:
            directory.commit()
            return
        # This manifest is not replaced in one rename with its file, so meanwhile it lists the old boxes and the new.
        path = get_manifest_path(self._directory / COCO_FILE)
        old_records = (record for record in read_manifest_records(path) if not record.get("accepted"))
        write_manifest(path, chain(old_records if path.exists() else (), export.generate_manifest_records()))
        directory.commit()
        write_manifest(path, export.generate_manifest_records())


def get_run_settings(prompts: Prompts) -> dict[str, str]:
    """Return the values that stored candidates depend on, each under the description of a change to it."""
    return {  # These keys are part of the stored format. A run from before one was added lacks it.
        "other weights": prompts.predictor.fingerprint,
        "other prompts or tiles": prompts.fingerprint,
        "another precision": prompts.predictor.runtime.precision,
        "another model configuration": prompts.predictor.configuration,
    }


def resolve_thresholds(prompts: Prompts, threshold: Threshold) -> np.ndarray:
    """Return [C] the minimum score of each class."""
    by_name = dict(zip(prompts.class_names, prompts.thresholds, strict=True))
    if threshold is not None:
        by_name |= threshold if isinstance(threshold, Mapping) else dict.fromkeys(by_name, threshold)
    if unknown_names := by_name.keys() - set(prompts.class_names):
        raise UsageError(f"threshold names the class {min(unknown_names)!r}, which is not among the prompts.")
    if not all(0 <= value <= 1 for value in by_name.values()):
        raise UsageError(f"threshold must be from 0 to 1, not {threshold}.")
    return np.array(list(by_name.values()), float)


def _process_inputs(
    names: Sequence[str],
    processor: DetectionProcessor,
    images: AnnotatedImages | None,
    stream: TextIO | None,
    progress: ProgressTracker,
    is_shared: bool,
) -> Summary:
    """Detect in and draw this rank's shard. The main process writes every rank's lines to `stream`."""
    summary = Summary(dict(zip(processor.prompts.class_names, processor.builder.thresholds.tolist(), strict=True)))
    shard = [names[index] for index in distributed.get_shard_indices(len(names))] if is_shared else names
    tasks = processor.process_images(shard)
    outcomes = images.draw_outdated(tasks, processor) if images else (outcome for outcome, _ in tasks)
    with closing(tasks), closing(outcomes):
        tracked = progress(outcomes, "Detecting this rank's shard" if is_shared else "Detecting", len(shard))
        for outcome in merge_shards(tracked, len(names)) if is_shared else tracked:
            if isinstance(outcome, SkippedImage):
                logger.warning(f"Skipped {outcome.name}: {outcome.reason}.")
                summary.skipped.append(outcome)
                continue
            summary.add_result(outcome)
            if stream:
                stream.write(outcome.format_line())
                stream.flush()
    remarks = processor.predictor.remarks()
    for remark in chain(*distributed.gather(remarks)) if is_shared else remarks:
        logger.warning(remark)
    return summary
