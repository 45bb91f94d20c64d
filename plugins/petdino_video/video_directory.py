"""The output directory of one video, with its stored candidates."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from petdino_core import Prompts
from petdino_core.data import DETECTIONS_FILE, OUTPUT_MARKER
from petdino_core.errors import PetDinoError
from petdino_core.inference import Database
from petdino_core.labelling import DIGESTS_TABLE, MASKS_TABLE, OutputDirectory, get_cached_digest, get_run_settings
from petdino_core.progress import ProgressTracker
from petdino_video import exports
from petdino_video.annotated_video import write_annotated_video
from petdino_video.job import CANDIDATES_TABLE, Analysis
from petdino_video.results import FrameResult
from petdino_video.settings import FORMAT_FILES, VideoSettings
from petdino_video.summary import VideoSummary

logger = logging.getLogger(__name__)

DATABASE_FILE = ".petdino-video.sqlite"
TRACKS_FILE = "tracks.csv"
CROSSINGS_FILE = "crossings.csv"
ANNOTATED_FILE = "annotated.webm"
_OPTIONAL_OUTPUTS = (TRACKS_FILE, CROSSINGS_FILE, ANNOTATED_FILE, *FORMAT_FILES.values())


class VideoDirectory(OutputDirectory):
    """The constructor raises an error if an output would replace a file that the user created or edited."""

    def __init__(self, path: Path, database: Database, settings: VideoSettings, overwrite: bool) -> None:
        super().__init__(path, database, overwrite)
        self._candidates = database.open_table(CANDIDATES_TABLE)
        self.outputs = [DETECTIONS_FILE, *(FORMAT_FILES[name] for name in dict.fromkeys(settings.formats))]
        is_requested = {TRACKS_FILE: settings.track, CROSSINGS_FILE: settings.lines, ANNOTATED_FILE: settings.draw}
        self.outputs += [output for output in is_requested if is_requested[output]]
        for output in self.outputs:
            if (path / output).is_dir():
                raise PetDinoError(f"{path / output} is a directory; move it, or choose another --out.")
            self.check_output(output)
        for output in FORMAT_FILES.values() if settings.track else ():
            if output not in self.outputs and self._is_unedited(output):
                self.outputs.append(output)
        self.outputs.sort()
        self._may_restart = overwrite
        self._state = database.open_table("settings")

    def bind_source(self, source: Path, prompts: Prompts) -> None:
        """Reject or discard the results of another video or other settings. A changed file starts again."""
        digest = get_cached_digest(self.database.open_table(DIGESTS_TABLE), source)
        settings = get_run_settings(prompts)
        changes = [key for key, value in settings.items() if self._state.get(key, value) != value]
        is_same_content = self._state.get("digest") == digest
        if not is_same_content and self._state.get("source") != str(source):
            changes.append(f"another video, {self._state.get('source')}")
        if changes and self._candidates and not self._may_restart:
            raise PetDinoError(
                f"{self.path} holds results from {changes[0]}; choose another --out, or --overwrite them."
            )
        if changes or not is_same_content:
            self._state.pop("finished", None)
            self._candidates.clear()
            self.database.open_table(MASKS_TABLE).clear()
        self._state.update(settings | {"source": str(source), "digest": digest})

    def load_summary(self, request: str) -> VideoSummary | None:
        """Return the summary of the last run if its `request` was the same, and its outputs are intact."""
        finished = self._state.get("finished")
        if finished and finished["request"] == request and all(map(self._is_unedited, self.outputs)):
            return VideoSummary(**finished["summary"] | {"reused_count": finished["summary"]["frame_count"]})
        return None

    def stage_analysis(self, analysis: Analysis, progress: ProgressTracker) -> None:
        results = analysis.results
        frames: Iterable[FrameResult] = analysis.iterate_frames()
        if analysis.mask_store:
            frames = progress(frames, f"Segmenting {analysis.video.path.name}", results.frame_count)
        contents = {
            DETECTIONS_FILE: exports.format_detection_lines(frames, analysis.summary.name, analysis.video.size),
            TRACKS_FILE: exports.format_tracks_csv(results),
            CROSSINGS_FILE: exports.format_crossings_csv(analysis.crossings, results.class_names),
            FORMAT_FILES["mot"]: exports.format_mot(results),
            FORMAT_FILES["cvat-video"]: exports.format_cvat_xml(results, analysis.video, analysis.settings.stride),
        }
        for output in contents.keys() & self.outputs:
            self.stage_output(output, [(output, contents[output])])
        if ANNOTATED_FILE in self.outputs:
            write_annotated_video(self.stage_file(ANNOTATED_FILE), analysis, progress)

    def commit_outputs(self, request: str, summary: VideoSummary) -> None:
        """Replace the outputs with the staged ones, and remove earlier ones that would contradict them."""
        self.check_staged_files()
        self._state.pop("finished", None)
        self.commit()
        for output in set(_OPTIONAL_OUTPUTS).difference(self.outputs):
            if self._is_unedited(output):
                (self.path / output).unlink()
            elif self.list_written_files(output) and (self.path / output).exists():
                logger.warning(f"{self.path / output} has been edited, so it was not updated.")
        self._state["finished"] = {"request": request, "summary": asdict(summary)}

    def _is_unedited(self, output: str) -> bool:
        return bool(self.list_written_files(output)) and (self.path / output).exists() and not self.is_edited(output)


def check_subdirectories(parent: Path, names: Sequence[str]) -> None:
    """Raise an error if one of the paths holds something, and no run created it."""
    for path in (parent / name for name in names):
        if path.is_file() or (path.is_dir() and any(path.iterdir()) and not (path / OUTPUT_MARKER).exists()):
            raise PetDinoError(f"{path} is not from a petdino run; move it, or choose another --out.")


@contextmanager
def open_database(directory: Path, create: bool) -> Iterator[Database]:
    """Lock `directory` by opening its database. Without `create`, a temporary one stands in for a missing one."""
    path = directory / DATABASE_FILE
    if create:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / OUTPUT_MARKER).touch()
    with closing(Database(path if create or path.exists() else None)) as database:
        yield database
