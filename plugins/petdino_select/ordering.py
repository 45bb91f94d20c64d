"""Orders unreviewed images by how much of the collection each would add to what the reviewed images cover."""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np

from petdino_core.errors import UsageError

REFERENCE_COUNT = 1024
"""The number of sampled regions on which coverage is measured. It makes time and memory linear in the image count."""
BASE_WEIGHT = 0.25
"""Added to each uncertainty, so that an image with no borderline detection is still chosen if it is unlike the rest."""
BASE_CLASS_GAIN = 0.25
"""Added to each image's class gain, so that an image with no predicted class can still be chosen."""
_CHUNK_SIZE = 256


def order_images(
    uncertainties: np.ndarray,
    descriptors: np.ndarray,
    is_reviewed: np.ndarray,
    count: int | None = None,
    seed: int = 0,
    has_class: np.ndarray | None = None,
) -> np.ndarray:
    """Return the indices of `count` unreviewed images, or of all of them, with the most useful to label first.

    `uncertainties` [N] are from 0 to 1, and all equal if there are no predictions. `descriptors` are [N, D], or
    [N, R, D] for R regions of each image, where a row of zeros is padding. `is_reviewed` [N] is boolean, and so is
    `has_class` [N, C], the classes predicted in each image. A smaller `count` gives a prefix of the same order.
    """
    uncertainties = np.asarray(uncertainties, np.float32)
    descriptors = np.asarray(descriptors)
    is_reviewed = np.asarray(is_reviewed, bool)
    if descriptors.ndim == 2:
        descriptors = descriptors[:, None]
    if descriptors.ndim != 3 or not uncertainties.shape == is_reviewed.shape == descriptors.shape[:1]:
        raise UsageError(
            "Expected uncertainties [N], descriptors [N, D] or [N, R, D] and is_reviewed [N], "
            f"not {uncertainties.shape}, {descriptors.shape} and {is_reviewed.shape}."
        )
    if not (np.isfinite(descriptors).all() and ((uncertainties >= 0) & (uncertainties <= 1)).all()):
        raise UsageError("descriptors must be finite, and uncertainties must be from 0 to 1.")
    has_class = np.zeros((len(descriptors), 0), bool) if has_class is None else np.asarray(has_class, bool)
    if has_class.shape[:-1] != is_reviewed.shape:
        raise UsageError(f"Expected has_class [N, C] with N = {len(is_reviewed)}, not {has_class.shape}.")
    similarities = _compute_similarities(descriptors, np.random.default_rng(seed))
    indices = _maximize_coverage(similarities, BASE_WEIGHT + uncertainties, has_class, is_reviewed)
    return np.fromiter(islice(indices, count), np.int64)


def _compute_similarities(descriptors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return [N, M] from 0 to 1: how well each image's most similar region matches each of M sampled regions."""
    is_region = descriptors.any(2)
    positions = random.permutation(np.argwhere(is_region))[:REFERENCE_COUNT]
    similarities = np.zeros((len(descriptors), len(positions)), np.float32)
    if not len(positions):
        return similarities
    references = descriptors[*positions.T].astype(np.float32)
    mean = references.mean(0)  # Centring removes what all regions share, which would dominate the cosine.
    references = _normalize_vectors(references - mean)
    for start in range(0, len(descriptors), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        regions = _normalize_vectors(descriptors[rows] - mean) * is_region[rows, :, None]
        cosines = np.tensordot(regions, references, (2, 1))
        similarities[rows] = cosines.max(1).clip(0, 1)
    return similarities


def _maximize_coverage(
    similarities: np.ndarray, weights: np.ndarray, has_class: np.ndarray, is_reviewed: np.ndarray
) -> Iterator[int]:
    """Yield the image with the highest product of weight, coverage gain and class gain, repeatedly.

    This is lazy greedy facility location: neither gain ever rises, so only the top of the heap needs recomputing.
    The class gain is the rise in the sum over classes of log(1 + image count). Ties go to the higher weight.
    """
    coverage = similarities[is_reviewed].max(0, initial=0)
    image_counts = has_class[is_reviewed].sum(0)

    def make_entry(index: int) -> tuple[float, float, int]:
        coverage_gain = (similarities[index] - coverage).clip(min=0).sum()
        class_gain = BASE_CLASS_GAIN + np.log1p(1 / (1 + image_counts[has_class[index]])).sum()
        return -float(weights[index] * coverage_gain * class_gain), -float(weights[index]), index

    heap = [make_entry(index) for index in np.flatnonzero(~is_reviewed).tolist()]
    heapq.heapify(heap)
    while heap:
        entry = make_entry(heapq.heappop(heap)[2])
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            np.maximum(coverage, similarities[entry[2]], out=coverage)
            image_counts += has_class[entry[2]]
            yield entry[2]


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
