"""An image with its cached encodings, and batched encoding of images and tiles."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import OutOfMemoryError, Tensor

from petdino_core.data.images import ImageLike, read_header, read_image
from petdino_core.data.pixels import crop_image
from petdino_core.errors import UsageError
from petdino_core.inference.interface import Predictor, PromptKind, get_batch_size
from petdino_core.inference.tiling import Window, make_windows

_DEFAULT_CACHE_BYTES = 800_000_000


class ImageHandle:
    """An image opened for one predictor. A file is decoded on first use; opening it reads only its header."""

    def __init__(self, predictor: Predictor, source: ImageLike, cache_size: int | None = None) -> None:
        """`cache_size` is the number of encodings that it keeps: by default, 800 MB of them."""
        self.predictor = predictor
        self.path = Path(source) if isinstance(source, str | Path) else None
        self.cache_size = max(1, _DEFAULT_CACHE_BYTES // predictor.encoding_bytes) if cache_size is None else cache_size
        self.prompt_cache: dict[tuple[object, ...], Tensor] = {}
        """The visual prompts embedded from this image, by tile size and boxes."""
        self._image = None if self.path else read_image(source)
        self._decoding_lock = threading.Lock()
        self._inputs: dict[Window, Any] = {}
        self._encodings: dict[Window, Any] = {}
        self._derived: dict[tuple[Window, object], Any] = {}
        self.size = read_header(self.path).size if self.path else self.load_pixels().size

    @cached_property
    def digest(self) -> str:
        """A hash of the pixels."""
        return hashlib.sha256(self.load_pixels().tobytes()).hexdigest()[:16]

    def load_pixels(self) -> Image.Image:
        with self._decoding_lock:
            if self._image is None:
                assert self.path
                self._image = read_image(self.path)
            return self._image

    def make_views(self, tile_size: int) -> list[View]:
        """Return its tiles, or the whole image if `tile_size` is 0."""
        return [View(self, window) for window in make_windows(self.size, tile_size)]

    def prefetch(self, tile_size: int) -> None:
        """Decode the image and preprocess its first view, unless every view is already encoded."""
        windows = [window for window in make_windows(self.size, tile_size) if window not in self._encodings]
        if windows:
            with suppress(OutOfMemoryError):  # Its batch preprocesses it again, and can halve the batch size.
                self._inputs = {windows[0]: self._preprocess_window(windows[0])}

    def release_pixels(self) -> None:
        """Free the decoded image, if it can be read again."""
        with self._decoding_lock:
            self._inputs = {}
            if self.path:
                self._image = None

    def clear_cache(self) -> None:
        """Free the pixels and the encodings. `prompt_cache` is kept."""
        self.release_pixels()
        self._encodings = {}
        self._derived = {}

    def _preprocess_window(self, window: Window) -> Any:
        if (prefetched := self._inputs.pop(window, None)) is not None:
            return prefetched
        return self.predictor.preprocess_image(self._crop_window(window))

    def _crop_window(self, window: Window) -> Image.Image:
        image = self.load_pixels()
        return image if window == (0, 0, *self.size) else crop_image(image, window)


def open_handle(predictor: Predictor, image: ImageLike | ImageHandle, cache_size: int | None) -> ImageHandle:
    """Return a new handle, or `image` itself if it is already one of this predictor's."""
    if not isinstance(image, ImageHandle):
        return ImageHandle(predictor, image, cache_size)
    if image.predictor is not predictor:
        raise UsageError("The image was opened by another detector; open it again with this one.")
    return image


class View(NamedTuple):
    """A whole image, or one of its tiles."""

    image: ImageHandle
    window: Window

    @property
    def size(self) -> tuple[int, int]:
        return self.window[2] - self.window[0], self.window[3] - self.window[1]

    def get_derived(self, key: object, compute: Callable[[Image.Image], Any]) -> Any:
        """Return `compute` of the view's pixels. It is cached under `key` if the view's encoding is cached."""
        if (value := self.image._derived.get((self.window, key))) is None:
            value = compute(self.image._crop_window(self.window))
            if self.window in self.image._encodings:
                self.image._derived[self.window, key] = value
        return value


def encode_in_batches(
    views: Sequence[View], prompt_kinds: Set[PromptKind]
) -> Iterator[tuple[Sequence[int], list[Any]]]:
    """Yield batches of indices into `views`, each with its encodings. Views of one size keep their order.

    All views belong to one predictor. Cached encodings are reused, and threads preprocess one batch ahead.
    """
    if not views:
        return
    predictor = views[0].image.predictor
    batch_size = get_batch_size(predictor)
    groups = defaultdict(list)
    for index, view in enumerate(views):
        groups[predictor.get_batch_key(view.size)].append(index)
    encodings = [view.image._encodings.get(view.window) for view in views]
    uncached = [views[index] for index in chain(*groups.values()) if encodings[index] is None]

    with ThreadPoolExecutor(predictor.runtime.worker_count, "petdino-preprocess") as pool:
        inputs = pool.map(lambda view: view.image._preprocess_window(view.window), uncached, buffersize=batch_size)
        for batch in (batch for group in groups.values() for batch in batched(group, batch_size, strict=False)):
            missing = [index for index in batch if encodings[index] is None]
            new = predictor.encode_batch(list(islice(inputs, len(missing))), prompt_kinds) if missing else []
            new_by_index = dict(zip(missing, new, strict=True))
            for index, encoding in new_by_index.items():
                image, window = views[index]
                if len(image._encodings) < image.cache_size:
                    image._encodings[window] = encoding
            yield batch, [new_by_index.get(index, encodings[index]) for index in batch]
