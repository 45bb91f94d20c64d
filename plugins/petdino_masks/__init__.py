"""Masks for boxes, from SAM 2."""

from importlib.util import find_spec

from petdino_core.errors import PetDinoError
lazy from petdino_core.runtime import Runtime
lazy from petdino_masks.sam2 import Sam2Segmenter

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"


def load(source: str | None, runtime: Runtime) -> Sam2Segmenter:
    if not (find_spec("transformers") and find_spec("skimage")):
        raise PetDinoError('Masks need their extra; in petdino\'s source directory, run: pip install ".[masks]"')
    return Sam2Segmenter(source or DEFAULT_MODEL, runtime)
