"""Detection and tracking in one video at a time, with a run's prompts and settings."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from petdino_core import Detections, Prompts, distributed
from petdino_core.inference import Database, Table
from petdino_core.labelling import MASKS_TABLE, MaskStore, Segmenter
from petdino_core.progress import ProgressTracker
from petdino_video.camera import MotionEstimator
from petdino_video.decoding import Frame, UnreadableVideoError, Video
from petdino_video.detection import FrameProcessor
from petdino_video.results import Crossing, FrameResult, VideoResults
from petdino_video.settings import VideoSettings
from petdino_video.summary import VideoSummary
from petdino_video.tracking import NO_OBJECT, Tracker, compute_min_score

logger = logging.getLogger(__name__)

CANDIDATES_TABLE = "candidates"
_MAX_UNTRACKED_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class Analysis:
    """Everything that a video's outputs are derived from."""

    video: Video
    settings: VideoSettings
    results: VideoResults
    crossings: list[Crossing]
    summary: VideoSummary
    mask_store: MaskStore | None

    def iterate_frames(self) -> Iterator[FrameResult]:
        """Yield each frame's result, with its masks if the run has a segmenter. Missing masks are computed."""
        if self.mask_store is None:
            yield from self.results.iterate_frames()
            return
        with closing(self.video.iterate_frames(self.settings.stride)) as frames:
            for result, frame in zip(self.results.iterate_frames(), frames, strict=False):
                boxes = result.detections.boxes.tolist()
                masks = self.mask_store.get_masks(str(frame.index), self.video.size, boxes, frame.to_image)
                yield replace(result, detections=replace(result.detections, masks=masks))


@dataclass(frozen=True, eq=False)
class VideoJob:
    prompts: Prompts
    thresholds: np.ndarray
    """[C] the minimum score of each class."""
    settings: VideoSettings
    progress: ProgressTracker
    segmenter: Segmenter | None = None

    def describe_request(self, name: str, outputs: Sequence[str]) -> str:
        """Return a value that changes with whatever affects the outputs, apart from the stored candidates."""
        settings = replace(self.settings, formats=())
        mask_model = self.segmenter.fingerprint if self.segmenter else None
        return repr((name, outputs, self.prompts.class_names, self.thresholds.tolist(), settings, mask_model))

    def summarize_video(
        self, root: Path, name: str, process: Callable[[VideoJob, Video, str], VideoSummary]
    ) -> VideoSummary:
        """Open a video and call `process`, or return a summary that says why it cannot be read."""
        try:
            summary = process(self, Video(root / name), name)
        except UnreadableVideoError as error:
            logger.warning(f"Skipped {name}: {error.reason}.")
            return VideoSummary(name, problem=error.reason)
        if summary.problem:
            logger.warning(f"Read {summary.frame_count:,} frames of {name}, but {summary.problem}.")
        return summary

    @contextmanager
    def analyse_video(self, video: Video, name: str, database: Database | None) -> Iterator[Analysis]:
        """Detect and track in every frame. `database` stores candidates and masks, and supplies earlier ones."""
        table = database.open_table(CANDIDATES_TABLE) if database else None
        mask_store = (
            MaskStore(self.segmenter, database.open_table(MASKS_TABLE)) if self.segmenter and database else None
        )
        for line in self.settings.lines:
            if not line.intersects_frame(video.size):
                logger.warning(f"--line {line} lies outside {name}, which is {video.size[0]}x{video.size[1]} upright.")
        with closing(VideoResults(self.prompts.class_names, self.thresholds)) as results:
            with closing(self._detect_frames(video, table)) as outcomes:
                reused_count = self._track_frames(video, outcomes, results)
            if self.settings.track and results.compute_untracked_fraction() > _MAX_UNTRACKED_FRACTION:
                advice = "lower --stride if objects move far between frames, or else raise --threshold"
                logger.warning(f"Most detections in {name} are in no track, and are not counted; {advice}.")
            crossings = results.find_crossings(self.settings.lines)
            thresholds = dict(zip(self.prompts.class_names, self.thresholds.tolist(), strict=True))
            counts = self._count_results(results, crossings)
            summary = VideoSummary(name, results.frame_count, reused_count, thresholds, counts, video.damage)
            yield Analysis(video, self.settings, results, crossings, summary, mask_store)

    def detect_shard(self, video: Video, table: Table) -> int:
        """Store the candidates of this rank's share of the frames, and return how many frames the model ran on."""
        outcomes = self._detect_frames(video, table, distributed.get_rank(), distributed.get_world_size())
        return sum(not is_reused for _, _, is_reused in outcomes)

    def log_remarks(self) -> None:
        for remark in self.prompts.predictor.remarks():
            logger.warning(remark)

    def _detect_frames(
        self, video: Video, table: Table | None, rank: int = 0, world_size: int = 1
    ) -> Generator[tuple[Frame, Detections, bool]]:
        processor = FrameProcessor(self.prompts, compute_min_score(self.thresholds, self.settings.tracker))
        total = math.ceil(video.frame_count / (self.settings.stride * world_size))
        with (
            closing(video.iterate_frames(self.settings.stride)) as frames,
            closing(processor.process_frames(islice(frames, rank, None, world_size), table)) as outcomes,
        ):
            yield from self.progress(outcomes, f"Detecting in {video.path.name}", total or None)

    def _track_frames(
        self, video: Video, outcomes: Iterable[tuple[Frame, Detections, bool]], results: VideoResults
    ) -> int:
        """Fill `results`, and return the number of reused frames. A thread tracks while the model runs."""
        estimator = MotionEstimator()
        tracker = Tracker(video.size, video.frame_rate / self.settings.stride, self.thresholds, self.settings.tracker)

        def track_frame(outcome: tuple[Frame, Detections, bool]) -> bool:
            frame, candidates, is_reused = outcome
            object_ids = np.full(len(candidates), NO_OBJECT)
            if self.settings.track:
                object_ids = tracker.update(candidates, frame.time, estimator.estimate_motion(frame))
            results.add_frame(frame.index, frame.time, candidates, object_ids)
            return is_reused

        predictor = self.prompts.predictor
        buffer_size = 1 + (predictor.runtime.batch_size or predictor.max_batch_size)
        with ThreadPoolExecutor(1, "petdino-tracking") as pool:
            reused_count = sum(pool.map(track_frame, outcomes, buffersize=buffer_size))
        results.add_tracks(tracker.scene.finish_counting())
        return reused_count

    def _count_results(self, results: VideoResults, crossings: Sequence[Crossing]) -> dict[str, dict[str, int]]:
        counts = {"objects": results.count_tracks()} if self.settings.track else {}
        counts["detections"] = results.count_detections()
        totals = Counter((crossing.line_number, crossing.direction, crossing.label) for crossing in crossings)
        for number, line in enumerate(self.settings.lines, 1):
            for direction in line.directions:
                by_class = {name: totals[number, direction, label] for label, name in enumerate(results.class_names)}
                counts[f"line {number} {direction}"] = by_class
        return counts
