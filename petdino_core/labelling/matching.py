"""Finds the input that a labelled image is a copy of."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from petdino_core.data.images import UnreadableImageError, read_image
from petdino_core.files import compute_file_digest
from petdino_core.labelling.inputs import Inputs, make_unique_stems

_THUMBNAIL_SIZE = (64, 64)
_MAX_MEAN_DIFFERENCE = 4
_MAX_PEAK_DIFFERENCE = 24
"""Limits on the difference of two thumbnails, in levels of 255, that re-encoding stays within."""
_ADDED_BY_TOOLS = re.compile(r"^[0-9a-f]{8}-|\.rf\.[0-9a-f]+$")
"""What Label Studio prepends and Roboflow appends to a stem."""


class ImageMatcher:
    """Matches by bytes, since data sets hold renamed copies, and else by name and pixels, since tools re-encode.

    A name alone is not enough: two cameras can give two photos one name.
    """

    def __init__(self, inputs: Inputs, paths: Collection[Path]) -> None:
        """`paths` are the labelled images that will be looked up."""
        self._root = inputs.root
        self._names_by_digest = defaultdict(list)
        for name, digest in inputs.compute_digests({path.stat().st_size for path in paths}).items():
            self._names_by_digest[digest].append(name)
        self._names_by_stem = defaultdict(list)
        for name, flat_stem in make_unique_stems(inputs.names).items():
            path = PurePosixPath(name)
            for stem in {flat_stem.casefold(), path.stem.casefold(), path.name.replace(".", "_").casefold()}:
                self._names_by_stem[stem].append(name)

    def list_namesakes(self, image_name: str) -> list[str]:
        """Return the inputs that `image_name` may be named after."""
        stem = PurePosixPath(image_name).stem.casefold()
        return self._names_by_stem.get(stem) or self._names_by_stem.get(_ADDED_BY_TOOLS.sub("", stem), [])

    def find_inputs(self, path: Path, image_name: str) -> list[str]:
        if identical_names := self._names_by_digest.get(compute_file_digest(path)):
            return identical_names
        differences = {}
        for name in self.list_namesakes(image_name):
            with suppress(UnreadableImageError):
                difference = np.abs(_read_thumbnail(path) - _read_thumbnail(self._root / name))
                if difference.mean() <= _MAX_MEAN_DIFFERENCE and difference.mean(2).max() <= _MAX_PEAK_DIFFERENCE:
                    differences[name] = difference.mean()
        return [min(differences, key=differences.__getitem__)] if differences else []


def _read_thumbnail(path: Path) -> np.ndarray:
    return np.asarray(read_image(path).resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR), float)
