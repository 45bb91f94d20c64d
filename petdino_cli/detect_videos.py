"""The part of `petdino detect` that concerns videos. The plugin "video" of `petdino.inputs` does the work."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from petdino_core import labelling, plugins
from petdino_core.errors import PetDinoError, UsageError
lazy from petdino_core.data import is_video_name

logger = logging.getLogger(__name__)

VIDEO_FORMATS = ("mot", "cvat-video")


def _make_option(name: str, help_text: str, **settings: Any) -> Any:
    return typer.Option(name, help=help_text, rich_help_panel="Videos", **settings)


Stride = Annotated[int, _make_option("--stride", "Detect in every Nth frame.", min=1, metavar="N")]
ExampleFrame = Annotated[
    str | None,
    _make_option("--example-frame", "The frame that the boxes are on, as 120 or 4.5s. Default: 0.", metavar="N"),
]
Lines = Annotated[
    list[str] | None, _make_option("--line", "Count crossings of a segment, in pixels.", metavar="x1,y1,x2,y2 ...")
]
NoTrack = Annotated[bool, _make_option("--no-track", "Treat each frame alone, and count no objects.")]
NoVideos = Annotated[bool, _make_option("--no-videos", "Ignore the videos in directories.")]


def load_video_plugin() -> Any:
    plugin = plugins.load_plugin("inputs", "video")
    plugin.check_installation()
    return plugin


def find_inputs(paths: Sequence[Path], include_videos: bool, needs_videos: bool) -> labelling.Inputs:
    """Find images and videos. Without the video extra, videos that merely lie among images are ignored."""
    named_videos = [path for path in paths if is_video_name(path) and path.is_file()]
    if named_videos and not include_videos:
        raise UsageError(f"{named_videos[0]} is a video; remove it or --no-videos.")
    inputs = labelling.find_images(paths, include_videos)
    if not inputs.video_names:
        return inputs
    try:
        load_video_plugin()
    except PetDinoError as error:
        if needs_videos or named_videos or not inputs.names:
            raise
        logger.warning(f"Ignoring {len(inputs.video_names):,} of the files, such as {inputs.video_names[0]}. {error}")
        return replace(inputs, video_names=[])
    return inputs
