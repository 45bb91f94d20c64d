"""The text outputs of one video, each as a stream of chunks."""

import json
import re
from collections.abc import Iterable, Iterator
from xml.sax.saxutils import escape, quoteattr

from petdino_core.labelling import encode_coco_rle, format_csv_row, make_records
from petdino_video.decoding import Video
from petdino_video.results import Crossing, FrameResult, Track, VideoResults

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def format_detection_lines(frames: Iterable[FrameResult], name: str, size: tuple[int, int]) -> Iterator[str]:
    for frame in frames:
        pairs = zip(make_records(frame.detections), frame.track_ids, strict=True)
        detections = [record | {"track_id": track_id} for record, track_id in pairs]
        for record, mask in zip(detections, frame.detections.masks or (), strict=False):
            record.update(area=mask.area, mask=encode_coco_rle(mask))
        position = {"video": name, "frame": frame.index, "time": round(frame.time, 4)}
        yield json.dumps(position | {"width": size[0], "height": size[1], "detections": detections}) + "\n"


def format_tracks_csv(results: VideoResults) -> Iterator[str]:
    yield format_csv_row(["track_id", "class", "first frame", "last frame", "start", "end", "detections", "mean score"])
    for track in results.iterate_tracks():
        frames = map(str, track.frame_indices[[0, -1]])
        times = (f"{time:.3f}" for time in track.times[[0, -1]])
        totals = str(len(track.scores)), f"{track.scores.mean():.4f}"
        yield format_csv_row([str(track.id), results.class_names[track.label], *frames, *times, *totals])


def format_crossings_csv(crossings: Iterable[Crossing], class_names: tuple[str, ...]) -> Iterator[str]:
    yield format_csv_row(["frame", "time", "track_id", "class", "line", "direction"])
    for crossing in crossings:
        cells = [str(crossing.frame_index), f"{crossing.time:.3f}", str(crossing.track_id), class_names[crossing.label]]
        yield format_csv_row([*cells, str(crossing.line_number), crossing.direction])


def format_mot(results: VideoResults) -> Iterator[str]:
    """MOTChallenge's result format, whose frames are numbered from 1."""
    for frame in results.iterate_frames():
        rows = zip(frame.track_ids, frame.detections.boxes, frame.detections.scores, strict=True)
        for track_id, (x1, y1, x2, y2), score in rows:
            if track_id is not None:
                box = f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
                yield f"{frame.index + 1},{track_id},{box},{score:.4f},-1,-1,-1\n"


def format_cvat_xml(results: VideoResults, video: Video, stride: int) -> Iterator[str]:
    """The format "CVAT for video 1.1"."""
    names = [_INVALID_XML_CHARACTERS.sub("\ufffd", name) for name in results.class_names]
    yield '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n  <meta>\n    <task>\n'
    yield f"      <size>{video.frame_count}</size>\n      <mode>interpolation</mode>\n      <labels>\n"
    yield from (f"        <label><name>{escape(name)}</name></label>\n" for name in names)
    yield "      </labels>\n"
    yield f"      <original_size><width>{video.size[0]}</width><height>{video.size[1]}</height></original_size>\n"
    yield "    </task>\n  </meta>\n"
    for track in results.iterate_tracks():
        yield f'  <track id="{track.id}" label={quoteattr(names[track.label])} source="auto">\n'
        yield from _format_cvat_boxes(track, stride, video.frame_count)
        yield "  </track>\n"
    yield "</annotations>\n"


def _format_cvat_boxes(track: Track, stride: int, frame_count: int) -> Iterator[str]:
    """CVAT interpolates between keyframes, so a keyframe that is `outside` ends each run of consecutive boxes."""
    next_indices = [*track.frame_indices[1:], None]
    for index, next_index, (x1, y1, x2, y2) in zip(track.frame_indices, next_indices, track.boxes, strict=True):
        attributes = f'occluded="0" keyframe="1" xtl="{x1:.2f}" ytl="{y1:.2f}" xbr="{x2:.2f}" ybr="{y2:.2f}"'
        yield f'    <box frame="{index}" outside="0" {attributes} z_order="0"/>\n'
        if next_index != index + stride and index + 1 < frame_count:
            yield f'    <box frame="{index + 1}" outside="1" {attributes} z_order="0"/>\n'
