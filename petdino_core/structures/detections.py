"""The detections in one image."""

import html
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
lazy import supervision

from petdino_core.data.images import ImageLike, UnreadableImageError, read_image
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.structures.masks import Mask
lazy from petdino_core.structures import drawing

_MAX_CAPTION_COUNT = 40
"""With more boxes than this, captions would hide the objects, so a legend replaces them."""
_MAX_TABLE_ROWS = 20
_NOTEBOOK_SIDE = 800


@dataclass(frozen=True, eq=False)
class Detections:
    """Aligned arrays, best detection first. Index them together, as in `detections[detections.scores > 0.5]`."""

    boxes: np.ndarray
    """[N, 4] x1, y1, x2, y2 in pixels of the upright image."""
    scores: np.ndarray
    """[N] from 0 to 1."""
    labels: np.ndarray
    """[N] indices into `class_names`."""
    class_names: tuple[str, ...]
    masks: tuple[Mask, ...] | None = None
    """[N] from a `Segmenter`."""
    image_path: Path | None = None
    """The image's file, if it has one. Pixels are not kept, so that many results fit in memory."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> Detections:
        rows = np.atleast_1d(np.arange(len(self))[rows])
        masks = None if self.masks is None else tuple(self.masks[row] for row in rows)
        return replace(self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows], masks=masks)

    @property
    def names(self) -> list[str]:
        """Each detection's class name."""
        return [self.class_names[label] for label in self.labels]

    def counts(self) -> dict[str, int]:
        """The number of detections of every class, zeros included."""
        counts = np.bincount(self.labels, minlength=len(self.class_names))
        return dict(zip(self.class_names, counts.tolist(), strict=True))

    def load_image(self, image: ImageLike | None = None) -> Image.Image:
        """Return `image`, by default the file at `image_path`, in upright RGB."""
        source = self.image_path if image is None else image
        if source is None:
            raise UsageError("These detections are not from a file; give their image as the argument `image`.")
        return read_image(source)

    def draw(
        self, image: ImageLike | None = None, *, show_scores: bool = True, max_side: int | None = None
    ) -> Image.Image:
        """Return a copy of `image` with the masks, boxes and names, downscaled to any `max_side`."""
        pixels = self.load_image(image)
        is_crowded = len(self) > _MAX_CAPTION_COUNT
        captions = self.names
        if show_scores:
            captions = [f"{name} {score:.2f}" for name, score in zip(captions, self.scores, strict=True)]
        annotated = drawing.draw_boxes(
            pixels,
            self.boxes,
            self.labels,
            None if is_crowded else captions,
            masks=self.masks,
            max_side=max_side or max(pixels.size),
        )
        if is_crowded:
            counts = zip(*np.unique(self.labels, return_counts=True), strict=True)
            drawing.draw_legend(annotated, [(f"{self.class_names[label]}: {count}", label) for label, count in counts])
        return annotated

    def to_supervision(self) -> supervision.Detections:
        if not find_spec("supervision"):
            raise PetDinoError("to_supervision needs the package supervision; run: pip install supervision")
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            mask=np.stack([mask.to_array() for mask in self.masks]) if self.masks else None,
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            data={"class_name": np.array(self.names, str)},
        )

    def _repr_html_(self) -> str:
        """A notebook shows the annotated image, if `image_path` is readable, and a table of the best detections."""
        image_tag = ""
        with suppress(UnreadableImageError):
            if self.image_path:
                url = drawing.make_data_url(self.draw(max_side=_NOTEBOOK_SIDE))
                image_tag = f'<img src="{url}" alt="The image with its detections">'
        best = self[:_MAX_TABLE_ROWS]
        columns = {
            "Class": best.names,
            "Score": [f"{score:.2f}" for score in best.scores],
            "Box": [", ".join(f"{value:.0f}" for value in box) for box in best.boxes],
        }
        if best.masks:
            columns["Area"] = [f"{mask.area:,}" for mask in best.masks]
        caption = f"Detections: {len(self):,}" + (f", of which the best {len(best)}" if len(best) < len(self) else "")
        rows = [_format_html_row("td", cells) for cells in zip(*columns.values(), strict=True)]
        table = f"<caption>{caption}</caption>{_format_html_row('th', tuple(columns))}{''.join(rows)}"
        # The classes stop MathJax from typesetting a name that has dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{image_tag}<table>{table}</table></div>'


def _format_html_row(tag: str, cells: tuple[str, ...]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
