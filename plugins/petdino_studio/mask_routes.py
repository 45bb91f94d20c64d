"""The route that gives the page the outlines of its boxes."""

import threading
from functools import partial
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from pydantic import FiniteFloat

from petdino_core.data import read_header, read_image
from petdino_core.files import get_file_signature
from petdino_core.labelling import MaskStore, Segmenter, trace_polygons
from petdino_studio.project_state import compute_key
from petdino_studio.session import Session

MAX_BOX_COUNT = 64

type Corners = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


def add_mask_routes(app: FastAPI, session: Session, segmenter: Segmenter) -> None:
    store = MaskStore(segmenter, {})
    lock = threading.Lock()  # A second tab waits for an encoding in progress instead of repeating it.

    @app.post("/api/images/{image_id}/masks")
    def get_outlines(
        image_id: str, boxes: Annotated[list[Corners], Body(embed=True, max_length=MAX_BOX_COUNT)]
    ) -> list[list[list[list[float]]]]:
        """Return, for each box, the polygons of its mask."""
        if (path := session.image_paths.get(image_id)) is None:
            raise HTTPException(404, f"No image has the id {image_id!r}; reload the page.")
        key = compute_key((image_id, get_file_signature(path)))
        with lock:
            masks = store.get_masks(key, read_header(path).size, boxes, partial(read_image, path))
        return [[polygon.round(1).tolist() for polygon in trace_polygons(mask, join_parts=False)] for mask in masks]
