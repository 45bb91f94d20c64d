"""Decodes a local video file to upright frames, one at a time."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from petdino_core.data import UnreadableImageError
from petdino_core.errors import UsageError

_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,h264,hevc",
    "protocol_whitelist": "none",
}
"""FFmpeg detects a format by content, and playlist formats name other files and URLs. It may open none of them."""
_DAMAGE_MESSAGE = "it is damaged, so frames may be missing or distorted"
_DEFAULT_FRAME_RATE = 25.0
_DURATION_TOLERANCE_SECONDS = 0.1
_TRANSPOSE_BY_MATRIX = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}
"""By the signs of the display matrix's upper left 2x2 block."""


class UnreadableVideoError(UnreadableImageError):
    """No frame of the file can be decoded."""


@dataclass(frozen=True)
class Geometry:
    """The conversion of every frame to the size and orientation in which a player shows the first."""

    size: tuple[int, int]
    """Width and height when upright, with square pixels."""
    transpose: Image.Transpose | None
    is_sideways: bool


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    """Among all the frames of the video, from 0."""
    time: float
    """Seconds since the first frame."""
    geometry: Geometry
    decoded: av.VideoFrame

    def to_image(self, max_side: int | None = None) -> Image.Image:
        """Convert to upright RGB, downscaled if its longer side exceeds `max_side`."""
        size = self.geometry.size
        scale = min(1, max_side / max(size)) if max_side else 1
        width, height = (max(1, round(side * scale)) for side in (size[::-1] if self.geometry.is_sideways else size))
        rgb = self.decoded.reformat(width, height, "rgb24", interpolation="AREA", threads=1)
        image = Image.fromarray(rgb.to_ndarray())
        return image if self.geometry.transpose is None else image.transpose(self.geometry.transpose)


class Video:
    """A video file. The constructor decodes its first frame, or raises `UnreadableVideoError`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.damage = ""
        """What was wrong with the file in the last complete iteration, or empty if nothing was."""
        with _open_container(self.path) as (container, stream):
            self.frame_rate = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)
            """The mean number of frames per second."""
            self.frame_count = stream.frames or round((container.duration or 0) / av.time_base * self.frame_rate)
            """From the header, where it may be inexact or 0, until an iteration has completed."""
            first_frame = next(self._decode_stream(container, stream), None)
            if first_frame is None:
                raise UnreadableVideoError(path, "it has no frame that can be decoded")
            self.geometry = _read_geometry(first_frame, float(stream.sample_aspect_ratio or 1))

    @property
    def size(self) -> tuple[int, int]:
        return self.geometry.size

    def iterate_frames(self, stride: int = 1) -> Generator[Frame]:
        """Yield the frames whose index is a multiple of `stride`. Their times increase strictly."""
        self.damage = ""
        frame_count = 0
        time = -1 / self.frame_rate
        time_offset = None
        with _open_container(self.path) as (container, stream):
            stream.cctx.thread_type = "AUTO"
            for decoded in self._decode_stream(container, stream):
                previous_time = time
                time = previous_time + 1 / self.frame_rate
                if decoded.best_effort_timestamp is not None:
                    timestamp = float(stream.time_base * decoded.best_effort_timestamp)
                    if time_offset is None or timestamp - time_offset <= previous_time:  # Joined streams restart.
                        time_offset = timestamp - time
                    time = timestamp - time_offset
                if frame_count % stride == 0:
                    yield Frame(frame_count, time, self.geometry, decoded)
                frame_count += 1
        self.frame_count = frame_count

    def _decode_stream(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        """Yield the frames that can be decoded, and set `damage` if others cannot."""
        end_time = 0.0
        last_timestamp = None
        is_truncated = False
        try:
            for packet in container.demux():  # The declared duration covers the audio too.
                if not packet.size:
                    continue
                is_truncated = packet.is_corrupt
                if packet.pts is not None and not is_truncated:
                    end_time = max(end_time, float(packet.time_base * (packet.pts + (packet.duration or 0))))
                if packet.stream_index == stream.index and not is_truncated:
                    last_timestamp = packet.dts
                    yield from self._decode_packet(stream, packet)
                elif is_truncated:
                    self.damage = _DAMAGE_MESSAGE
        except av.FFmpegError:
            is_truncated = True
        if container.duration and end_time and container.duration_estimation_method == "stream":
            tolerance = _DURATION_TOLERANCE_SECONDS + 1 / self.frame_rate
            is_truncated |= end_time < container.duration / av.time_base - tolerance
        for frame in self._decode_packet(stream, None):
            # Frames are stored out of order, so a lost frame may precede one that is shown after the last packet.
            if not is_truncated or last_timestamp is None or (frame.pts or 0) <= last_timestamp:
                yield frame
        if is_truncated:
            self.damage = "it is truncated"

    def _decode_packet(self, stream: av.VideoStream, packet: av.Packet | None) -> list[av.VideoFrame]:
        with suppress(av.FFmpegError):
            frames = stream.decode(packet)
            if any(frame.is_corrupt or frame.decode_error_flags for frame in frames):
                self.damage = _DAMAGE_MESSAGE
            return frames
        self.damage = _DAMAGE_MESSAGE
        return []


def read_frame(path: str | Path, index: int = 0, *, time: float | None = None) -> Image.Image:
    """Return the upright frame with this `index` or, given `time` in seconds, the one that a player shows then."""
    video = Video(path)
    previous = None
    with closing(video.iterate_frames()) as frames:
        for frame in frames:
            if time is None and frame.index == index:
                return frame.to_image()
            if time is not None and previous and round(frame.time, 3) > time:
                return previous.to_image()
            previous = frame
    assert previous
    if time is not None and time < previous.time + 1 / video.frame_rate:
        return previous.to_image()
    position = index if time is None else f"at {time:g} s"
    raise UsageError(f"{path} has no frame {position}; its last is frame {previous.index}, at {previous.time:.2f} s.")


@contextmanager
def _open_container(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not path.is_file():
        raise UnreadableVideoError(path, "it is missing, or is not a regular file")
    try:
        file = path.open("rb")  # FFmpeg would parse a path as a URL.
    except OSError as error:
        raise UnreadableVideoError(path, str(error.strerror)) from error
    with file:
        try:
            container = av.open(file, "r", container_options=_CONTAINER_OPTIONS)
        except (av.FFmpegError, OSError) as error:
            raise UnreadableVideoError(path, "it is empty, truncated, a playlist or not a video") from error
        with container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
                raise UnreadableVideoError(path, "it has no video stream")
            if stream.cctx is None:
                raise UnreadableVideoError(path, "FFmpeg has no decoder for its codec")
            yield container, stream


def _read_geometry(frame: av.VideoFrame, pixel_aspect_ratio: float) -> Geometry:
    signs = (1, 0, 0, 1)
    if side_data := frame.side_data.get("DISPLAYMATRIX"):
        block = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]]
        signs = tuple(np.round(block / max(1, np.abs(block).max())).astype(int).tolist())
    transpose = _TRANSPOSE_BY_MATRIX.get(signs)
    is_sideways = transpose is not None and signs[0] == 0
    size = max(1, round(frame.width * pixel_aspect_ratio)), frame.height
    return Geometry(size[::-1] if is_sideways else size, transpose, is_sideways)
