"""An image with marks, from which a bank is built."""

from collections.abc import Sequence
from dataclasses import dataclass

from petdino_core.data.images import ImageLike
from petdino_core.errors import UsageError
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.interface import Predictor
from petdino_core.structures.marks import Mark


@dataclass(frozen=True, eq=False)
class Example:
    """The marks need not cover every object. An image without any is all background."""

    image: ImageLike | ImageHandle
    marks: Sequence[Mark]
    name: str = ""
    """The name used in messages. Default: the file name."""
    sampled_classes: frozenset[str] | None = None
    """The classes to whose mean prompts it contributes. Default: every class that it marks."""

    def open_image(self, predictor: Predictor, cache_size: int | None = None) -> ImageHandle:
        """Return a handle to the image. Of a file, only the header is read."""
        if not isinstance(self.image, ImageHandle):
            return ImageHandle(predictor, self.image, cache_size)
        if self.image.predictor is not predictor:
            raise UsageError("The example's image was opened by another detector; open it again with this one.")
        return self.image
