"""An LRU cache of image handles. An evicted example image keeps its embedded prompts."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from petdino_core import Detections, Detector, Prompts
from petdino_core.files import FileSignature, get_file_signature
from petdino_core.inference import ImageHandle, detect_batch, encode_in_batches

MAX_CACHED_IMAGES = 5
"""The current image, its two neighbours and the two most recent others."""
MAX_BYTES_PER_IMAGE = 600_000_000
"""Bounds an image's cached encodings. Further tiles are encoded again for each request."""
MAX_DECODED_EXAMPLES = 16
"""Bounds the decoded images while a bank is built. It is at least a batch, whose images are decoded together."""


@dataclass(eq=False)
class _Entry:
    handle: ImageHandle
    signature: FileSignature
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the handle is in use, so a request waits for an encoding in progress instead of repeating it."""
    last_result: tuple[Prompts, Detections] | None = None


class ImageCache:
    def __init__(self, detector: Detector) -> None:
        self.example_paths: Set[Path] = set()
        """The images whose embedded prompts survive eviction."""
        self._detector = detector
        self._encodings_per_image = max(1, MAX_BYTES_PER_IMAGE // detector.encoding_bytes)
        self._entries: OrderedDict[Path, _Entry] = OrderedDict()
        """Most recently used first."""
        self._lock = threading.Lock()

    def mark_as_recent(self, path: Path) -> None:
        self._get_entry(path, is_recent=True)
        self.evict_images()

    def detect_objects(self, path: Path, prompts: Prompts) -> Detections:
        """Return an image's detections with no threshold. The result for the latest `prompts` is cached."""
        with self._lock_image(path) as entry:
            if entry.last_result is None or entry.last_result[0] is not prompts:
                entry.last_result = prompts, detect_batch([entry.handle], prompts)[0]
            return entry.last_result[1]

    def encode_image(self, path: Path, tile_size: int) -> None:
        """Fill an image's encoding cache, for example boxes if the model takes them and otherwise for names."""
        prompt_kinds = (self._detector.prompt_kinds - {"text"}) or self._detector.prompt_kinds
        with self._lock_image(path) as entry:
            views = entry.handle.make_views(tile_size)[: self._encodings_per_image]
            for _ in encode_in_batches(views, prompt_kinds):
                pass

    @contextmanager
    def lock_examples(self, paths: Collection[Path]) -> Iterator[Iterator[ImageHandle]]:
        """Yield the handles of `paths`, all locked, since `make_bank` reads ahead. One thread at a time may call this.

        Only recent images cache their encodings, so memory does not grow with `paths` and no neighbour is evicted.
        """
        entries = [self._get_entry(path, is_recent=False) for path in paths]
        with self._lock:
            recent_entries = list(self._entries.values())[:MAX_CACHED_IMAGES]
        with ExitStack() as stack:
            stack.callback(self.evict_images)
            for entry in entries:
                stack.enter_context(entry.lock)
                entry.handle.cache_size = self._encodings_per_image if entry in recent_entries else 0
            yield _release_pixels_behind([entry.handle for entry in entries])

    def evict_images(self, keep_count: int = MAX_CACHED_IMAGES) -> None:
        with self._lock:
            for path, entry in list(self._entries.items())[keep_count:]:
                if path not in self.example_paths:
                    del self._entries[path]
                elif entry.lock.acquire(blocking=False):
                    entry.handle.clear_cache()
                    entry.last_result = None
                    entry.lock.release()

    @contextmanager
    def _lock_image(self, path: Path) -> Iterator[_Entry]:
        entry = self._get_entry(path, is_recent=True)
        try:
            with entry.lock:
                entry.handle.cache_size = self._encodings_per_image
                yield entry
        finally:
            self.evict_images()

    def _get_entry(self, path: Path, is_recent: bool) -> _Entry:
        signature = get_file_signature(path)
        with self._lock:
            if path not in self._entries or self._entries[path].signature != signature:
                self._entries[path] = _Entry(ImageHandle(self._detector, path), signature)
            if is_recent:
                self._entries.move_to_end(path, last=False)
            return self._entries[path]


def _release_pixels_behind(handles: Sequence[ImageHandle]) -> Iterator[ImageHandle]:
    """Yield `handles`, freeing the pixels of all but the last `MAX_DECODED_EXAMPLES`."""
    for index, handle in enumerate(handles):
        if index >= MAX_DECODED_EXAMPLES:
            handles[index - MAX_DECODED_EXAMPLES].release_pixels()
        yield handle
