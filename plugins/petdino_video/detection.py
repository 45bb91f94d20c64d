"""Each frame's candidates: from the result store if it has them, and otherwise from the model."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from petdino_core import Detections
from petdino_core.inference import (
    ImageHandle,
    PromptProcessor,
    ResultStore,
    Skipped,
    Table,
    detect_batch,
    run_pipeline,
)
from petdino_core.labelling import pack_candidates, unpack_candidates
from petdino_video.decoding import Frame

_STORED_FRACTION = 0.5
"""Candidates are stored down to this fraction of the lowest score needed, so a lower threshold can reuse them."""


@dataclass(frozen=True, eq=False)
class FrameProcessor(PromptProcessor):
    """The pipeline's processor for the frames of one video."""

    min_score: float
    """The lowest score that the caller needs."""

    def open_image(self, item: Frame) -> ImageHandle:
        return ImageHandle(self.predictor, item.to_image(), cache_size=0)

    def process_batch(self, items: Sequence[Frame], images: Sequence[ImageHandle]) -> list[dict[str, Any]]:
        pairs = zip(detect_batch(images, self.prompts), images, strict=True)
        return [self._pack_candidates(candidates, image.size) for candidates, image in pairs]

    def process_frames(self, frames: Iterable[Frame], table: Table | None) -> Generator[tuple[Frame, Detections, bool]]:
        """Yield each frame, its candidates, and whether they came from `table`, which holds them by frame index."""
        store = None if table is None else ResultStore(table, _get_cache_key, dict, self._check_reusable)
        with closing(run_pipeline(frames, self, store)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Skipped):
                    raise outcome.error
                yield outcome.item, unpack_candidates(outcome.result, self.prompts.class_names), outcome.image is None

    def _pack_candidates(self, candidates: Detections, size: tuple[int, int]) -> dict[str, Any]:
        """An image's 1,000 best candidates would take 3 GB for each hour of video, so fewer are kept."""
        is_kept = candidates.scores >= _STORED_FRACTION * self.min_score
        max_dropped = float(np.nanmax(candidates.scores[~is_kept], initial=-1))
        return pack_candidates(candidates[is_kept], size, 0) | {"dropped": max_dropped}

    def _check_reusable(self, packed: dict[str, Any]) -> dict[str, Any] | None:
        return packed if packed["dropped"] < self.min_score else None


def _get_cache_key(frame: Frame) -> str:
    return str(frame.index)
