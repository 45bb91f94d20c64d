"""Reads a finished run without a model, and exports chosen images to another directory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petdino_core.data.images import OUTPUT_MARKER, read_header
from petdino_core.data.provenance import DATABASE_FILE, get_manifest_path, read_detection_lines, write_manifest
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.files import get_relative_path, write_atomically
from petdino_core.inference.store import Database
from petdino_core.labelling.exports import Export, ExportImage, get_format
from petdino_core.labelling.inputs import Inputs, make_unique_stems
from petdino_core.labelling.label_store import LabelStore
from petdino_core.labelling.output_directory import ImageCopy, write_content
from petdino_core.labelling.results import ImageResult, ResultBuilder
from petdino_core.labelling.user_annotations import Box


@dataclass(frozen=True, eq=False)
class FinishedRun:
    directory: Path
    inputs: Inputs
    """The images that were read."""
    digests: dict[str, str]
    """By image name: the SHA-256 of its file when the run read it."""
    thresholds: dict[str, float]
    """By class name, in the prompts' order."""
    model_name: str
    reviewed_names: frozenset[str]
    """The images that have complete reviewed labels now."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.thresholds)

    def iterate_results(self, names: Iterable[str] | None = None) -> Iterator[ImageResult]:
        """Yield the result of each of `names`, by default of every image. The run is locked meanwhile."""
        thresholds = np.array(list(self.thresholds.values()))
        builder = ResultBuilder(self.class_names, thresholds, LabelStore(self.directory).load())
        with closing(Database(self.directory / DATABASE_FILE)) as database:
            candidates = database.open_table("candidates")
            for name in self.inputs.names if names is None else names:
                yield builder.build_result(name, self.digests[name], candidates[self.digests[name]])

    def export_images(self, names: Sequence[str], directory: Path, format_name: str) -> Path:
        """Call `export_images` with the predictions of `names`."""
        boxes = {result.name: result.boxes for result in self.iterate_results(names)}
        return export_images(self.inputs.root, boxes, directory, format_name, self.class_names)


def is_run_directory(path: Path) -> bool:
    return (path / DATABASE_FILE).exists()


def record_run(
    database: Database, root: Path, digests: Mapping[str, str], thresholds: Mapping[str, float], model_name: str
) -> None:
    """Store what `read_run` needs. Paths are stored both ways, since the run may move with or without its job."""
    assert database.path
    roots = [get_relative_path(root, database.path.parent), str(root)]
    record = {"roots": roots, "digests": digests, "thresholds": thresholds, "model": model_name}
    if Path(model_name).is_absolute():
        record["relative_model"] = get_relative_path(Path(model_name), database.path.parent)
    database.open_table("finished")["run"] = record


def read_run(directory: str | Path) -> FinishedRun:
    directory = Path(directory)
    if not is_run_directory(directory):
        raise UsageError(f"{directory} is not the --out of `petdino detect`.")
    with closing(Database(directory / DATABASE_FILE)) as database:
        record = database.open_table("finished").get("run")
    if not record or not record.get("digests"):
        advice = "repeat its `petdino detect` command, which reuses the stored results"
        raise PetDinoError(f"{directory} holds no finished run, or one from petdino 0.1.0; {advice}.")
    digests = record["digests"]
    root = _find_root([directory / root for root in record["roots"]], digests)
    if root is None:
        advice = "repeat its `petdino detect` command with their new location"
        raise PetDinoError(f"The images of {directory} are no longer in {record['roots'][-1]}; {advice}.")
    reviewed_digests = {digest for digest, image in LabelStore(directory).load().items() if image.annotations.complete}
    reviewed_names = frozenset(name for name, digest in digests.items() if digest in reviewed_digests)
    inputs = Inputs(root, list(digests), [root])
    model_name = record["model"]
    if "relative_model" in record and (model_path := directory / record["relative_model"]).exists():
        model_name = str(model_path.resolve())
    return FinishedRun(directory, inputs, digests, record["thresholds"], model_name, reviewed_names)


def add_earlier_inputs(inputs: Inputs, directory: Path, database: Database) -> Inputs:
    """Return `inputs` with the images of the last run in `directory` that still exist, so that no output loses them."""
    earlier_names = [line["image"] for line in read_detection_lines(directory)]
    if set(earlier_names) <= set(inputs.names):
        return inputs
    stored_roots = [directory / root for root in database.open_table("finished").get("run", {}).get("roots", [])]
    root = _find_root([*stored_roots, inputs.root, *inputs.root.parents], earlier_names)
    advice = "choose another --out, or drop them with --overwrite"
    if root is None:
        if stored_roots and stored_roots[0].exists() and stored_roots[0].samefile(inputs.root):
            return inputs  # Every image was renamed or replaced.
        raise PetDinoError(
            f"{directory} holds results for images that are not found, such as {earlier_names[0]}; {advice}."
        )
    given_root = inputs.root.resolve()
    omitted_paths = {root / name for name in earlier_names} - {given_root / name for name in inputs.names}
    omitted_paths = {path for path in omitted_paths if path.exists()}
    if not omitted_paths:
        return inputs
    if not given_root.is_relative_to(root):
        count = f"{len(omitted_paths):,} other images, in {root}"
        raise PetDinoError(f"{directory} holds results for {count}; give those as a PATH too, {advice}.")
    paths = omitted_paths | {given_root / name for name in inputs.names}
    return Inputs(root, sorted(path.relative_to(root).as_posix() for path in paths), inputs.directories)


def export_images(
    root: Path, boxes: Mapping[str, Sequence[Box]], directory: Path, format_name: str, class_names: Sequence[str] = ()
) -> Path:
    """Write a new `directory` with the images named relative to `root` and their `boxes`, marked as not reviewed.

    It has the layout of a run's export, with the images in `images/` if the format has no copies. Return the path to
    import into an annotation tool.
    """
    stems = make_unique_stems(sorted(boxes))
    images = [ExportImage(root, name, stems[name], read_header(root / name).size, boxes[name]) for name in boxes]
    return write_export(images, directory, format_name, class_names)


def check_export_directory(directory: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UsageError(f"--out {directory} is not empty, and may hold corrections; choose a new directory.")


def write_export(images: Sequence[ExportImage], directory: Path, format_name: str, class_names: Sequence[str]) -> Path:
    """Like `export_images`, for images that may have masks. If all are reviewed, it is a data set with no manifest."""
    has_predictions = not all(image.is_reviewed for image in images)
    export_format = get_format(format_name)
    check_export_directory(directory)
    all_names = tuple(dict.fromkeys([*class_names, *(box.name for image in images for box in image.boxes)]))
    with write_atomically(directory.resolve()) as staging_directory:
        staging_directory.mkdir()
        if has_predictions:
            (staging_directory / OUTPUT_MARKER).touch()
        root = staging_directory / "images"
        if not export_format.has_images:
            for image in images:
                write_content(root / image.flat_name, ImageCopy(image.path))
            images = [replace(image, root=root, name=image.flat_name) for image in images]
        export = Export(root, staging_directory, all_names, images.__iter__, embeds_manifest=True)
        for name, content in export_format.generate_files(export):
            write_content(staging_directory / name.removeprefix(f"{export_format.output}/"), content)
        is_file = (staging_directory / export_format.output).is_file()
        if export_format.has_manifest and has_predictions:
            manifest_path = get_manifest_path(Path(export_format.output if is_file else ""))
            records = export.generate_manifest_records(export_format.join_parts)
            write_manifest(staging_directory / manifest_path, records)
    return directory / export_format.output if is_file else directory


def _find_root(candidates: Sequence[Path], names: Iterable[str]) -> Path | None:
    """Return the first directory that holds any of `names`."""
    names = list(names)
    return next((root.resolve() for root in candidates if any((root / name).exists() for name in names)), None)
