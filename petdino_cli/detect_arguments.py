"""Parses and validates the arguments of `petdino detect`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from PIL import Image

from petdino_cli.detect_videos import load_video_plugin
from petdino_core import labelling
from petdino_core.errors import PetDinoError, UsageError
lazy from petdino_core.data import is_video_name, read_header
lazy from petdino_core.structures import make_marks, validate_mark


def read_class_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise PetDinoError(f"--classes {path} is not UTF-8 text; save it as UTF-8, with one name per line.") from error
    if names := [line.strip() for line in lines if line.strip()]:
        return names
    raise UsageError(f"--classes {path} is empty; write one name per line.")


def parse_threshold(argument: str) -> tuple[str, float]:
    """Return the class name, which is empty for all classes, and the value."""
    name, _, text = argument.rpartition("=")
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return name.strip(), float(text)
    raise UsageError(f"--threshold {argument} needs a number from 0 to 1, as in 0.3 or jar=0.15.")


def parse_boxes(arguments: list[str]) -> dict[str, list[list[float]]]:
    boxes: dict[str, list[list[float]]] = {}
    for argument in arguments:
        name, _, corners = argument.rpartition("=")
        if not name.strip():
            raise UsageError(f"The box {argument!r} needs a name, as in jar=10,20,110,220.")
        boxes.setdefault(name.strip(), []).append(parse_corners(corners, argument))
    return boxes


def parse_corners(corners: str, argument: str, noun: str = "The box") -> list[float]:
    try:
        x1, y1, x2, y2 = map(float, corners.strip(" []()").split(","))
    except ValueError as error:
        raise UsageError(f"{noun} {argument!r} needs four numbers, x1,y1,x2,y2, in pixels.") from error
    return [x1, y1, x2, y2]


def resolve_example(
    example: Path | None, frame: str | None, inputs: labelling.Inputs, boxes: dict[str, Any], negatives: list[Any]
) -> Path | Image.Image:
    """Return the image or the video's frame that the boxes are on, after validating them against its size."""
    if example is None:
        is_video = bool(inputs.video_names) and (frame is not None or not inputs.names)
        names = inputs.video_names if is_video else inputs.names
        if len(names) > 1:
            noun = "videos" if is_video else "images"
            raise UsageError(f"There are {len(names):,} {noun}; give the one that the boxes are on as --example.")
        example = inputs.root / names[0]
    if frame is not None and not is_video_name(example):
        raise UsageError(f"--example-frame {frame} needs a video as --example, not {example}.")
    image = _read_example_frame(example, frame or "0") if is_video_name(example) else None
    size = image.size if image else read_header(example).size
    for mark in make_marks(boxes, negatives):
        validate_mark(mark, size)
    return image or example


def _read_example_frame(path: Path, argument: str) -> Image.Image:
    if argument.isdecimal():
        return load_video_plugin().read_frame(path, int(argument))
    if re.fullmatch(r"\d*\.?\d+s", argument):
        return load_video_plugin().read_frame(path, time=float(argument.removesuffix("s")))
    raise UsageError(f"--example-frame {argument} needs an index from 0, as in 120, or seconds, as in 4.5s.")
