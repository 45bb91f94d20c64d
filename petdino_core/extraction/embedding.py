"""Embeds the marks of example images as visual prompts, in batches of images or tiles."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby

import torch
from torch import Tensor

from petdino_core.bank import ExampleRecord
from petdino_core.extraction.example import Example
from petdino_core.inference.image_handle import ImageHandle, View, encode_in_batches
from petdino_core.inference.interface import VisualPredictor, get_batch_size
from petdino_core.inference.pipeline import Completed, Skipped, run_pipeline
from petdino_core.inference.tiling import assign_windows, crop_boxes
from petdino_core.structures.marks import Mark, stack_boxes, validate_mark

type Outcome = Completed[Example, ImageEmbeddings] | Skipped[Example]
type _CacheKey = tuple[object, ...]
type _Group = tuple[Mark, ...]
"""The marks that give one vector: all boxes of a class in an image, or one negative."""


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """The vectors [N, D] that one image adds to a bank, each with its class name, or None for a negative."""

    record: ExampleRecord
    names: list[str | None]
    vectors: Tensor


@dataclass(frozen=True)
class EmbeddingProcessor:
    predictor: VisualPredictor
    tile_size: int
    cache_size: int | None
    """The number of encodings kept by each handle that it opens."""

    def open_image(self, item: Example) -> ImageHandle:
        return item.open_image(self.predictor, self.cache_size)

    def process_batch(self, items: Sequence[Example], images: Sequence[ImageHandle]) -> list[ImageEmbeddings]:
        records = []
        groups_by_item = []
        for example, image in zip(items, images, strict=True):
            marks = tuple(validate_mark(mark, image.size) for mark in example.marks)
            path = str(image.path.absolute()) if image.path else None
            records.append(ExampleRecord(example.name, path, image.digest, marks))
            groups_by_item.append(_group_marks(marks, example.sampled_classes))
        self._fill_prompt_caches(images, groups_by_item)
        results = []
        for record, image, groups in zip(records, images, groups_by_item, strict=True):
            rows = [image.prompt_cache[self._get_cache_key(group)] for group in groups]
            vectors = torch.stack(rows) if rows else torch.empty(0)
            results.append(ImageEmbeddings(record, [group[0].name for group in groups], vectors))
        return results

    def embed_examples(self, examples: Iterable[Example]) -> Iterator[Outcome]:
        """Yield an outcome for each example, in order.

        The caller's own handles are not prefetched, because their caches may make decoding unnecessary.
        """
        for is_open, run in groupby(examples, lambda example: isinstance(example.image, ImageHandle)):
            if is_open:
                for batch in batched(run, get_batch_size(self.predictor), strict=False):
                    images = [self.open_image(example) for example in batch]
                    yield from map(Completed, batch, self.process_batch(batch, images), images, strict=True)
            else:
                yield from run_pipeline(run, self)

    def _get_cache_key(self, group: _Group) -> _CacheKey:
        return self.tile_size, *(mark.box for mark in group)

    def _fill_prompt_caches(self, images: Sequence[ImageHandle], groups_by_item: Sequence[list[_Group]]) -> None:
        """Embed each uncached group: the mean over the views that hold its boxes, weighted by their box counts."""
        uncached = defaultdict[ImageHandle, dict[_CacheKey, _Group]](dict)
        for image, groups in zip(images, groups_by_item, strict=True):
            for group in groups:
                if (key := self._get_cache_key(group)) not in image.prompt_cache:
                    uncached[image][key] = group
        boxes_by_view = defaultdict[View, dict[_CacheKey, Tensor]](dict)
        for image, group_by_key in uncached.items():
            views = image.make_views(self.tile_size)
            for key, group in group_by_key.items():
                boxes = stack_boxes(group)
                view_indices = assign_windows(boxes, [view.window for view in views])
                for index in view_indices.unique().tolist():
                    boxes_by_view[views[index]][key] = crop_boxes(boxes[view_indices == index], views[index].window)

        # Row-major order makes the floating-point sums independent of the order of the marks.
        views = sorted(boxes_by_view, key=lambda view: (view.window[1], view.window[0]))
        sums: dict[tuple[ImageHandle, _CacheKey], Tensor] = {}
        for indices, encodings in encode_in_batches(views, {"visual"}):
            batch = [views[index] for index in indices]
            vectors = self.predictor.embed_batch(encodings, [list(boxes_by_view[view].values()) for view in batch])
            for view, view_vectors in zip(batch, vectors, strict=True):
                for (key, boxes), vector in zip(boxes_by_view[view].items(), view_vectors, strict=True):
                    weight = len(boxes) / len(uncached[view.image][key])
                    sums[view.image, key] = sums.get((view.image, key), 0) + weight * vector
        for (image, key), vector in sums.items():
            image.prompt_cache[key] = vector


def _group_marks(marks: Sequence[Mark], sampled_classes: frozenset[str] | None) -> list[_Group]:
    marks_by_name = defaultdict(list)
    for mark in marks:
        if mark.name is not None and (sampled_classes is None or mark.name in sampled_classes):
            marks_by_name[mark.name].append(mark)
    return [(mark,) for mark in marks if mark.name is None] + [tuple(group) for group in marks_by_name.values()]
