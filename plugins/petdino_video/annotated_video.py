"""Draws a video's tracks, lines and running counts on its frames."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

from PIL import Image, ImageDraw

from petdino_core.progress import ProgressTracker
from petdino_core.visualization import draw_boxes, draw_legend
from petdino_video.crossings import Line
from petdino_video.decoding import Frame
from petdino_video.encoding import write_video
from petdino_video.job import Analysis
from petdino_video.results import FrameResult

MAX_SIDE = 1280
_MAX_NAMED_BOX_COUNT = 15
"""With more boxes than this, class names would hide the objects, so a caption is only the track's id."""
_WORKER_COUNT = 2

type _Legend = list[tuple[str, int]]


def write_annotated_video(path: Path, analysis: Analysis, progress: ProgressTracker) -> None:
    """Decode the video again, and write the frames that have results, at their own times."""
    video = analysis.video
    settings = analysis.settings

    def draw_frame(frame: Frame, item: tuple[FrameResult, _Legend]) -> tuple[float, Image.Image]:
        return frame.time, _draw_result(frame, *item, settings.lines)

    with (
        closing(video.iterate_frames(settings.stride)) as frames,
        ThreadPoolExecutor(_WORKER_COUNT, "petdino-drawing") as pool,
    ):
        items = _add_legends(analysis)
        images = pool.map(draw_frame, frames, items, buffersize=2 * _WORKER_COUNT)
        tracked = progress(images, f"Drawing {video.path.name}", analysis.results.frame_count)
        write_video(path, tracked, video.frame_rate / settings.stride)


def _add_legends(analysis: Analysis) -> Iterator[tuple[FrameResult, _Legend]]:
    """Yield each frame's result, with each class's counts of objects and crossings up to that frame."""
    pending = deque(analysis.crossings)
    object_counts: Counter[int] = Counter()
    crossing_counts: Counter[tuple[int, int, str]] = Counter()
    last_id = 0

    def format_row(label: int) -> str:
        parts = [f"{analysis.results.class_names[label]}: {object_counts[label]}"]
        for number, line in enumerate(analysis.settings.lines, 1):
            counts = ", ".join(f"{crossing_counts[label, number, name]} {name}" for name in line.directions)
            parts.append(f"line {number}: {counts}")
        return " | ".join(parts)

    for result in analysis.iterate_frames():
        pairs = zip(result.track_ids, result.detections.labels.tolist(), strict=True)
        new_labels = {track_id: label for track_id, label in pairs if track_id and track_id > last_id}
        object_counts.update(new_labels.values())
        last_id = max(new_labels, default=last_id)  # Ids ascend with the frame of first appearance.
        while pending and pending[0].frame_index <= result.index:
            crossing = pending.popleft()
            crossing_counts[crossing.label, crossing.line_number, crossing.direction] += 1
        yield result, [(format_row(label), label) for label in sorted(object_counts)]


def _draw_result(frame: Frame, result: FrameResult, legend: _Legend, lines: Sequence[Line]) -> Image.Image:
    detections = result.detections
    pairs = zip(result.track_ids, detections.scores, strict=True)
    captions = [f"#{track_id}" if track_id else f"{score:.2f}" for track_id, score in pairs]
    if len(detections) <= _MAX_NAMED_BOX_COUNT:
        captions = [f"{name} {caption}" for name, caption in zip(detections.names, captions, strict=True)]
    size = frame.geometry.size
    image = frame.to_image(MAX_SIDE)
    image = draw_boxes(image, detections.boxes, detections.labels, captions, masks=detections.masks, size=size)
    for line in lines:
        points = [value * image.width / size[0] for value in astuple(line)]
        ImageDraw.Draw(image).line(points, "black", width=5)
        ImageDraw.Draw(image).line(points, "white", width=3)
    draw_legend(image, legend)
    return image
