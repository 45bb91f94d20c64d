"""Held-out images that may select weights: none has the contents of a training image."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from petdino_core.data import Dataset
from petdino_core.files import compute_file_digest, get_file_signature


def exclude_training_images(validation: Dataset, train: Sequence[Dataset]) -> Dataset:
    validation_keys, *train_keys = _compute_content_keys([validation, *train])
    excluded_keys = set().union(*train_keys)
    return validation.subset([index for index, key in enumerate(validation_keys) if key not in excluded_keys])


def choose_held_out_indices(train: Sequence[Dataset], order: np.ndarray, image_count: int) -> list[int]:
    """Take up to `image_count` images of `train[0]` in `order`, leaving each class an image to train on.

    If every image is the only one of some class, one is taken regardless. The first has a box, and none has a copy.
    """
    dataset = train[0]
    keys = _compute_content_keys(train)
    key_counts = Counter(key for dataset_keys in keys for key in dataset_keys)
    candidates = [index for index in order.tolist() if key_counts[keys[0][index]] == 1]
    remaining_counts = np.array([len(indices) for indices in dataset.group_images_by_class()])
    indices: list[int] = []
    for index in candidates:
        labels = np.unique(dataset[index].labels)
        if (indices or len(labels)) and (remaining_counts[labels] > 1).all():
            indices.append(index)
            remaining_counts[labels] -= 1
        if len(indices) == image_count:
            break
    return indices or [index for index in candidates if dataset.box_counts[index]][:1]


def _compute_content_keys(datasets: Sequence[Dataset]) -> list[list[Hashable]]:
    """Return a key for each image, equal for files with equal bytes. Only files that share a size are read."""
    paths_by_dataset = [[sample.path for sample in dataset] for dataset in datasets]
    sizes = {path: (get_file_signature(path) or [0])[0] for paths in paths_by_dataset for path in paths}
    size_counts = Counter(sizes.values())
    digests = {}
    for path, size in sizes.items():
        if size_counts[size] > 1:
            with suppress(OSError):
                digests[path] = compute_file_digest(path)
    return [[digests.get(path, path) for path in paths] for paths in paths_by_dataset]
