"""The training and validation splits of a run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petdino_core.data import Dataset, open_dataset
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.progress import ProgressTracker
from petdino_core.training.hold_out import choose_held_out_indices, exclude_training_images
from petdino_core.training.recipe import Recipe

logger = logging.getLogger(__name__)

type DatasetSource = Dataset | str | Path


@dataclass(frozen=True)
class Splits:
    train: list[Dataset]
    excluded_counts: list[int]
    """For each of `train`, the number of images that were excluded for having no box."""
    validation: Dataset
    prompt_dataset: Dataset
    """The source of validation's visual prompts."""
    is_held_out: bool
    bank_dataset: Dataset
    """The first of `train`, with its held-out image if that is the only one of some class."""


def choose_splits(
    data: Sequence[DatasetSource], val: DatasetSource | None, recipe: Recipe, progress: ProgressTracker
) -> Splits:
    """Validate on `val`, else on the first dataset's validation split, else on a seeded fraction of its images."""
    if len(data) < recipe.min_datasets:
        raise UsageError(f"The recipe has min_datasets={recipe.min_datasets}, but --data was given {len(data)} times.")
    datasets = [source if isinstance(source, Dataset) else open_dataset(source, progress=progress) for source in data]
    train = [_select_labelled_images(dataset, recipe) for dataset in datasets]
    excluded_counts = [len(dataset) - len(subset) for dataset, subset in zip(datasets, train, strict=True)]
    if val is None:
        validation = train[0].open_split("val")
        validation = None if validation is None or validation.split == train[0].split else validation
    else:
        validation = val if isinstance(val, Dataset) else open_dataset(val, default_split="val", progress=progress)

    if validation is not None and recipe.keep_best and (recipe.validations or recipe.make_bank):
        validation = _remove_overlap(validation, train)

    rng = np.random.default_rng(recipe.seed)
    is_held_out = validation is None
    bank_dataset = train[0]
    if validation is None:
        indices = np.sort(_choose_held_out_indices(train, recipe, rng))
        validation = train[0].subset(indices)
        train[0] = train[0].subset(np.setdiff1d(np.arange(len(train[0])), indices))
        is_untrained = (train[0].count_boxes_by_class() == 0) & (validation.count_boxes_by_class() > 0)
        if recipe.keep_best and is_untrained.any():
            name = validation.class_names[is_untrained.argmax()]
            logger.warning("The only image of %r is held out, so only the bank learns it; label another.", name)
        else:
            bank_dataset = train[0]
    elif validation.fingerprint in {dataset.fingerprint for dataset in datasets}:
        logger.warning("--val names the training images, which inflates the validation's AP.")
    validation = _select_labelled_images(validation, recipe)
    if len(validation) > recipe.validation_images:
        validation = validation.subset(np.sort(rng.permutation(len(validation))[: recipe.validation_images]))

    # Prompts come from the training set with the most classes in common, or from the validation set's training split.
    candidates = [bank_dataset, *train[1:]]
    prompt_dataset = max(candidates, key=lambda dataset: len({*dataset.class_names} & {*validation.class_names}))
    if not {*validation.class_names} <= {*prompt_dataset.class_names} and validation.split != "train":
        prompt_dataset = validation.open_split("train") or prompt_dataset
    return Splits(train, excluded_counts, validation, prompt_dataset, is_held_out, bank_dataset)


def _remove_overlap(validation: Dataset, train: Sequence[Dataset]) -> Dataset | None:
    """Return None if no image with a box remains, so that training images are held out instead."""
    unseen = exclude_training_images(validation, train)
    if overlap_count := len(validation) - len(unseen):
        logger.warning("Validation omits %d images of %s that are training images too.", overlap_count, validation.name)
    return None if overlap_count and not unseen.box_counts.any() else unseen


def _choose_held_out_indices(train: Sequence[Dataset], recipe: Recipe, rng: np.random.Generator) -> list[int]:
    dataset = train[0]
    if np.count_nonzero(dataset.box_counts) < 2:
        raise PetDinoError(f"{dataset.name} has one labelled image, so none can be held out; give --val.")
    order = rng.permutation(len(dataset))
    image_count = np.clip(round(recipe.hold_out * len(order)), 1, min(recipe.validation_images, len(order) - 1))
    if recipe.keep_best:
        if not (indices := choose_held_out_indices(train, order, image_count)):
            raise PetDinoError(
                f"Every image of {dataset.name} has a copy in --data, so none can be held out; give --val."
            )
        return indices
    if not dataset.box_counts[order[:image_count]].any():  # Hold out an image with a box too.
        order = np.roll(order, -np.flatnonzero(dataset.box_counts[order])[0])
    return order[:image_count].tolist()


def _select_labelled_images(dataset: Dataset, recipe: Recipe) -> Dataset:
    if not dataset.box_counts.any():
        raise PetDinoError(f"The {dataset.split} split of {dataset.name} has no boxes.")
    return dataset if recipe.background or dataset.is_reviewed else dataset.subset(np.flatnonzero(dataset.box_counts))
