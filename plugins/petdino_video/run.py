"""Resumable detection and tracking over videos, in memory that does not grow with their length."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from petdino_core import Bank, Detector, Prompts, distributed
from petdino_core.data import OUTPUT_MARKER
from petdino_core.errors import UsageError
from petdino_core.inference import share_tables
from petdino_core.labelling import (
    Inputs,
    OutputDirectory,
    Segmenter,
    Threshold,
    find_images,
    is_run_directory,
    make_unique_stems,
    resolve_thresholds,
)
from petdino_core.progress import ProgressTracker, no_progress
from petdino_video.decoding import UnreadableVideoError, Video
from petdino_video.exports import format_detection_lines
from petdino_video.job import CANDIDATES_TABLE, VideoJob
from petdino_video.settings import VideoSettings
from petdino_video.summary import VideoSummary, format_counts_csv
from petdino_video.video_directory import (
    VideoDirectory,
    check_subdirectories,
    open_database,
)

VIDEOS_DIRECTORY = "videos"
COUNTS_FILE = "counts.csv"


def detect_videos(
    detector: Detector,
    paths: str | Path | Sequence[str | Path],
    prompts: Prompts | Bank | Sequence[str],
    out: str | Path,
    *,
    threshold: Threshold = None,
    overwrite: bool = False,
    progress: ProgressTracker = no_progress,
    segmenter: Segmenter | None = None,
    **settings: Any,
) -> list[VideoSummary]:
    """Run `petdino detect` on the videos at or under `paths`. `settings` are the fields of `VideoSettings`."""
    run = VideoRun(find_images(paths, include_videos=True), out, VideoSettings(**settings), overwrite)
    return run.detect(detector.as_prompts(prompts), threshold, progress, segmenter=segmenter)


class VideoRun:
    """Videos and their output directory. The constructor runs every check that needs no model, and writes no output."""

    def __init__(self, inputs: Inputs, out: str | Path, settings: VideoSettings, overwrite: bool = False) -> None:
        """`overwrite` replaces edited outputs, and the results of other videos, prompts, weights or settings."""
        if not inputs.video_names:
            raise UsageError(f"No videos among the inputs in {inputs.root}.")
        self.directory = Path(out) / VIDEOS_DIRECTORY
        self._root = inputs.root
        self._stems = make_unique_stems(inputs.video_names)
        self._settings = settings
        self._overwrite = overwrite
        self._check_input_overlap(inputs)
        check_subdirectories(self.directory, ["", *self._stems.values()])
        with open_database(self.directory, create=False) as database:
            OutputDirectory(self.directory, database, overwrite).check_output(COUNTS_FILE)
        for stem in self._stems.values():
            with open_database(self.directory / stem, create=False) as database:
                VideoDirectory(self.directory / stem, database, settings, overwrite)

    def detect(
        self,
        prompts: Prompts,
        threshold: Threshold = None,
        progress: ProgressTracker = no_progress,
        share_ranks: bool = False,
        segmenter: Segmenter | None = None,
    ) -> list[VideoSummary]:
        """Run the model on the frames that have no stored result, and update the outputs.

        With `share_ranks`, every rank must make the same call. They share each video's frames, and the main process
        then tracks, runs any `segmenter` and draws.
        """
        job = VideoJob(prompts, resolve_thresholds(prompts, threshold), self._settings, progress, segmenter)
        if not share_ranks or distributed.get_world_size() == 1:
            return self._process_videos(job)
        computed_counts = {name: self._detect_shard(name, job) for name in self._stems}
        summaries = distributed.run_on_main_process(lambda: self._process_videos(job))
        return [replace(item, reused_count=item.reused_count - computed_counts[item.name]) for item in summaries]

    def describe_outputs(self) -> str:
        first_stem, *other_stems = self._stems.values()
        target = f"a directory for each video in {self.directory}" if other_stems else self.directory / first_stem
        return f"{self.directory / COUNTS_FILE}, and {target}"

    def _check_input_overlap(self, inputs: Inputs) -> None:
        out = self.directory.parent
        if out.exists() and not out.is_dir():
            raise UsageError(f"--out {out} is a file; give a directory.")
        if not is_run_directory(out) and out.resolve() in map(Path.resolve, inputs.directories):
            raise UsageError(f"--out {out} is an input, which is never written to; try --out {out / 'petdino'}.")
        if any((inputs.root / name).resolve().is_relative_to(self.directory.resolve()) for name in self._stems):
            raise UsageError(f"The output {self.directory} holds inputs; choose another --out.")

    def _process_videos(self, job: VideoJob) -> list[VideoSummary]:
        """counts.csv also lists the videos of earlier commands, while their directories exist."""
        with open_database(self.directory, create=True) as database:
            table = database.open_table("summaries")
            for stem in table:
                if not (self.directory / stem).exists():
                    del table[stem]
            summaries = []
            for name, stem in self._stems.items():
                summaries.append(job.summarize_video(self._root, name, self._process_video))
                table[stem] = asdict(summaries[-1])
            directory = OutputDirectory(self.directory, database, self._overwrite)
            directory.remove_partial_files([])
            rows = format_counts_csv([VideoSummary(**table[stem]) for stem in sorted(table)])
            directory.stage_output(COUNTS_FILE, [(COUNTS_FILE, rows)])
            directory.check_staged_files()
            directory.commit()
            directory.remove_partial_files([])
        job.log_remarks()
        return summaries

    def _process_video(self, job: VideoJob, video: Video, name: str) -> VideoSummary:
        with self._open_directory(name, job.prompts) as directory:
            request = job.describe_request(name, directory.outputs)
            if summary := directory.load_summary(request):
                return summary
            with job.analyse_video(video, name, directory.database) as analysis:
                directory.stage_analysis(analysis, job.progress)
            directory.commit_outputs(request, analysis.summary)
            return analysis.summary

    def _detect_shard(self, name: str, job: VideoJob) -> int:
        """Store the candidates of this rank's frames, and return how many frames all ranks ran the model on.

        `_process_videos` reports a video that cannot be read.
        """
        directory = None  # Only the main process opens it.
        is_needed = False
        with ExitStack() as stack:
            with distributed.share_errors(), suppress(UnreadableVideoError):
                if distributed.is_main_process():
                    Video(self._root / name)
                    directory = stack.enter_context(self._open_directory(name, job.prompts))
                    is_needed = not directory.load_summary(job.describe_request(name, directory.outputs))
            if not distributed.broadcast(is_needed):
                return 0
            sharing = share_tables(directory.database if directory else None, [CANDIDATES_TABLE])
            with sharing as (table,), distributed.share_errors():
                computed_count = job.detect_shard(Video(self._root / name), table)
        return distributed.broadcast(sum(distributed.gather(computed_count)))

    @contextmanager
    def _open_directory(self, name: str, prompts: Prompts) -> Iterator[VideoDirectory]:
        path = self.directory / self._stems[name]
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / OUTPUT_MARKER).touch()
        with open_database(path, create=True) as database:
            directory = VideoDirectory(path, database, self._settings, self._overwrite)
            directory.bind_source(self._root / name, prompts)
            directory.remove_partial_files([])
            try:
                yield directory
            finally:
                directory.remove_partial_files([])


@dataclass(frozen=True)
class VideoStream:
    """A run that writes each video's lines of detections.jsonl to standard output, and leaves nothing on disk."""

    inputs: Inputs
    settings: VideoSettings

    def detect(self, prompts: Prompts, threshold: Threshold, progress: ProgressTracker) -> list[VideoSummary]:
        job = VideoJob(prompts, resolve_thresholds(prompts, threshold), self.settings, progress)
        summaries = [job.summarize_video(self.inputs.root, name, _print_lines) for name in self.inputs.video_names]
        job.log_remarks()
        return summaries


def _print_lines(job: VideoJob, video: Video, name: str) -> VideoSummary:
    with job.analyse_video(video, name, None) as analysis:
        sys.stdout.writelines(format_detection_lines(analysis.iterate_frames(), name, video.size))
        sys.stdout.flush()
    return analysis.summary
