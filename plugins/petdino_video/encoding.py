"""Encodes images as a WebM video with VP9, which browsers play without a licensed codec."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

_TIME_BASE = Fraction(1, 1000)
_ENCODER_OPTIONS = {"crf": "32", "b": "0", "deadline": "realtime", "cpu-used": "8", "row-mt": "1", "lag-in-frames": "0"}
_KEYFRAME_INTERVAL = 60


def write_video(path: Path, frames: Iterable[tuple[float, Image.Image]], frame_rate: float) -> None:
    """Write RGB images of one size, each at its time in seconds. `frame_rate` sets the duration of the last."""
    with path.open("wb") as file, av.open(file, "w", format="webm") as container:
        rate = Fraction(frame_rate).limit_denominator(1001) or _TIME_BASE
        stream = container.add_stream("libvpx-vp9", rate, _ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.cctx
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = _TIME_BASE
        encoder.gop_size = _KEYFRAME_INTERVAL
        encoder.colorspace = av.video.reformatter.Colorspace.ITU709
        timestamp = -1
        for time, image in frames:
            if timestamp < 0:
                encoder.width, encoder.height = image.size
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1)
            timestamp = max(timestamp + 1, round(time / _TIME_BASE))
            frame.pts = timestamp
            frame.time_base = _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
