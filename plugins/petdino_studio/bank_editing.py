"""Joins banks and renames their classes, without their images."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from petdino_core import Bank, PetDinoError


def merge_banks(first: Bank, second: Bank) -> Bank:
    """Return a bank with the examples of both. An example that both have counts once.

    Each class keeps its threshold and the offset of its fitted prompt from its mean, and `second` wins a shared class.
    Adaptations cannot be joined, so they are removed.
    """
    if first.tile != second.tile:
        raise PetDinoError(
            f"The bank was made with --tile {second.tile}, and the open bank with --tile {first.tile}; "
            'click "Close bank" first, or extract it again with that tile size.'
        )
    first = first.remove_adaptation()
    second = second.remove_adaptation()
    class_names = tuple(dict.fromkeys(first.class_names + second.class_names))
    second_labels = torch.tensor([class_names.index(name) for name in second.class_names])
    origins = {(origin.digest, origin.marks): origin for origin in first.origins}
    is_new = torch.tensor([(origin.digest, origin.marks) not in origins for origin in second.origins])
    second_sources = len(first.origins) + is_new.cumsum(0) - 1
    rows = is_new[second.sources]
    negative_rows = is_new[second.negative_sources]
    bank = replace(
        first,
        class_names=class_names,
        origins=first.origins + tuple(second.origins[index] for index in is_new.nonzero().flatten().tolist()),
        vectors=torch.cat([first.vectors, second.vectors[rows]]),
        labels=torch.cat([first.labels, second_labels[second.labels[rows]]]),
        sources=torch.cat([first.sources, second_sources[second.sources[rows]]]),
        negatives=torch.cat([first.negatives, second.negatives[negative_rows]]),
        negative_sources=torch.cat([first.negative_sources, second_sources[second.negative_sources[negative_rows]]]),
        thresholds={**first.thresholds, **second.thresholds},
        estimate=None,
        notes=(),
    )
    if first.fitted is None and second.fitted is None:
        return bank
    offsets = torch.zeros(len(class_names), bank.vectors.shape[1])
    offsets[first.prompted_labels] = first.prompts - first.means
    offsets[second_labels[second.prompted_labels]] = second.prompts - second.means
    box_fit = first.box_fit if second.box_fit is None else second.box_fit
    return replace(bank, fitted=bank.means + offsets[bank.prompted_labels], box_fit=box_fit)


def rename_classes(bank: Bank, new_names: Mapping[str, str]) -> Bank:
    """`new_names` has every class of `bank`, by its old name."""

    def rename_keys[T](values: Mapping[str, T]) -> dict[str, T]:
        return {new_names[name]: value for name, value in values.items()}

    origins = []
    for origin in bank.origins:
        marks = tuple(replace(mark, name=mark.name and new_names[mark.name]) for mark in origin.marks)
        origins.append(replace(origin, marks=marks))
    return replace(
        bank,
        class_names=tuple(new_names[name] for name in bank.class_names),
        origins=tuple(origins),
        thresholds=rename_keys(bank.thresholds),
        estimate=bank.estimate and replace(bank.estimate, classes=rename_keys(bank.estimate.classes)),
    )
