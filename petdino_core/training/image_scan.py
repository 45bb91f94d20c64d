"""Reads a training set's image files once, for a digest of their contents and for their aspect ratios."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from petdino_core.data import Dataset, Sample, read_header
from petdino_core.errors import PetDinoError
from petdino_core.files import compute_file_digest, get_cache_directory, write_atomically
from petdino_core.progress import ProgressTracker

_THREAD_COUNT = 16


class ImageScan(NamedTuple):
    digest: str
    """Of all files' contents. A move or a copy leaves it unchanged."""
    aspect_ratios: np.ndarray
    """Width over height, or 1 for an unreadable image."""


def scan_images(dataset: Dataset, progress: ProgressTracker) -> ImageScan:
    """The result is cached until a file's size or modification time changes."""
    location = hashlib.sha256(bytes(dataset[0].path)).hexdigest()[:12]
    name = f"{location}-{dataset.fingerprint}-{dataset.compute_image_signature()}.npz"
    cache_path = get_cache_directory() / "image-scans" / name
    with suppress(FileNotFoundError), np.load(cache_path) as cached:
        return ImageScan(str(cached["digest"]), cached["aspect_ratios"])
    digest = hashlib.sha256()
    aspect_ratios = []
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        results = pool.map(_scan_image, dataset, buffersize=4 * _THREAD_COUNT)
        for file_digest, aspect_ratio in progress(results, "Hashing images", len(dataset)):
            digest.update(file_digest.encode())
            aspect_ratios.append(aspect_ratio)
    scan = ImageScan(digest.hexdigest()[:24], np.array(aspect_ratios))
    with suppress(OSError), write_atomically(cache_path, durable=True) as temporary_path:
        np.savez(temporary_path, digest=scan.digest, aspect_ratios=scan.aspect_ratios)
    return scan


def _scan_image(sample: Sample) -> tuple[str, float]:
    try:
        width, height = read_header(sample.path).size
        return compute_file_digest(sample.path), width / height
    except PetDinoError, OSError:
        return "unreadable", 1
