"""Synthetic videos: encoded images, and a camera that pans and zooms over a photo."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw

_FAST_OPTIONS = {
    "libx264": {"preset": "superfast", "crf": "20"},
    "libx265": {"preset": "ultrafast", "crf": "20", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "20", "b": "0"},
}


def write_clip(path, images, codec="libx264", frame_rate=10, times=None, configure=None, **container_options):
    """`times` are the frames' seconds, for a variable frame rate. `configure` receives the stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, frame_rate, _FAST_OPTIONS.get(codec))
        stream.cctx.pix_fmt = "yuv420p"
        stream.cctx.time_base = Fraction(1, 1000 if times else frame_rate)
        if configure:
            configure(stream)
        for index, image in enumerate(images):
            if index == 0:
                stream.cctx.width, stream.cctx.height = image.size
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(1000 * times[index]) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def render_conveyor(frame_count, size=(320, 180)):
    """Red squares enter on the left every 20 frames and move right. Blue ones do so from the right, every 40."""
    for index in range(frame_count):
        image = Image.new("RGB", size)
        for start in range(max(0, index // 20 - 5) * 20, index + 1, 20):
            x = 5 * (index - start) - 10
            ImageDraw.Draw(image).rectangle((x, 20, x + 29, 49), fill="red")
            if start % 40 == 0:
                ImageDraw.Draw(image).rectangle((size[0] - x - 30, 70, size[0] - x - 1, 99), fill="blue")
        yield image


def make_windows(size, frame_count, min_scale, max_scale, seed=0):
    """Return [frame_count, 4] views of a photo. They visit its four corners, zoom in and out, and return."""
    generator = np.random.default_rng(seed)
    corners = np.roll([[0, 0], [1, 0], [1, 1], [0, 1]], generator.integers(4), axis=0)
    progress = np.linspace(0, 4, frame_count)
    positions = np.column_stack([np.interp(progress, range(5), [*values, values[0]]) for values in corners.T])
    zoom = (1 + np.cos(np.pi * progress * generator.uniform(0.5, 1) + generator.uniform(0, 2 * np.pi))) / 2
    sizes = np.outer(min_scale + (max_scale - min_scale) * zoom, size)
    origins = positions * (size - sizes)
    return np.hstack([origins, np.minimum(origins + sizes, size)])


def render_windows(photo, windows, frame_size):
    return (photo.resize(frame_size, Image.Resampling.BILINEAR, tuple(window)) for window in windows)


def project_boxes(boxes, window, frame_size, min_visible_fraction=0.0):
    """Return the indices of the photo's boxes [N, 4] that a window shows, and those boxes clipped to the frame."""
    limits = np.tile(frame_size, 2)
    projected = (boxes - np.tile(window[:2], 2)) * limits / np.tile(window[2:] - window[:2], 2)
    clipped = projected.clip(0, limits)
    visible_sides = clipped[:, 2:] - clipped[:, :2]
    min_areas = min_visible_fraction * (projected[:, 2:] - projected[:, :2]).prod(1)
    (indices,) = np.nonzero((visible_sides.min(1) >= 1) & (visible_sides.prod(1) >= min_areas))
    return indices, clipped[indices]
