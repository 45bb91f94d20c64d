"""Builds a bank from examples or from a data set. In a single process each image is encoded once."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from operator import length_hint
from pathlib import Path

import torch

from petdino_core import distributed, plugins
from petdino_core.bank import Bank
from petdino_core.data.discovery import make_absolute
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.extraction.cross_validation import MAX_CLASSES, BankFitter
from petdino_core.extraction.embedding import EmbeddingProcessor, ImageEmbeddings, Outcome
from petdino_core.extraction.example import Example
from petdino_core.extraction.sampling import ExampleSampler
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.interface import VisualPredictor
from petdino_core.inference.pipeline import Completed, Skipped
from petdino_core.inference.tiling import check_tile_size, choose_tile_size
from petdino_core.progress import ProgressTracker
from petdino_core.structures.marks import stack_boxes, validate_mark
lazy from petdino_core.checkpoints.sources import PUBLISHED

TILE_SAMPLE_SIZE = 16
"""The number of leading examples from which the tile size is chosen."""


def make_bank(
    predictor: VisualPredictor,
    examples: Iterable[Example],
    class_names: Sequence[str],
    base: Bank | None,
    fit: bool,
    adapt: bool,
    tile_size: int | None,
    progress: ProgressTracker,
) -> Bank:
    """Implement `Promptable.make_bank`. An unreadable image raises its error."""
    total = length_hint(examples) or None
    examples = (_add_default_name(example, number) for number, example in enumerate(examples, 1))
    leading = list(islice(examples, TILE_SAMPLE_SIZE)) if tile_size is None and base is None else []
    base_images = _split_by_image(base) if base else []
    builder = _BankBuilder(predictor, class_names, base, base_images, fit, adapt, tile_size, leading)
    for outcome in progress(builder.processor.embed_examples(chain(leading, examples)), "Encoding examples", total):
        if isinstance(outcome, Skipped):
            raise outcome.error
        builder.add_image(outcome)
    return builder.finish_bank(progress)


def extract_bank(
    predictor: VisualPredictor,
    sampler: ExampleSampler,
    base: Bank | None,
    fit: bool,
    adapt: bool,
    tile_size: int | None,
    share_ranks: bool,
    progress: ProgressTracker,
) -> Bank:
    """Implement `Promptable.extract_prompts`. An unreadable image is skipped, and listed in the bank."""
    examples = sampler.read_examples(progress)
    base_images = []
    if base:
        base.check_fingerprint(predictor.fingerprint, predictor.name)
        digests = sampler.find_labelled_digests(base.origins, predictor, progress)
        names = set(sampler.mark_names)
        if sampler.dataset.is_reviewed and not names.isdisjoint(base.class_names):
            names.update(base.class_names)  # The reviewer has deleted or renamed any class that it no longer lists.
        base_images = list(_remove_relabelled_marks(_split_by_image(base), digests, names))
        if not base_images:  # The data set replaces every example, so only a forced tile size remains of the base.
            if tile_size is None and not base.is_tile_automatic:
                tile_size = base.tile
            base = None
    if not fit and base:
        base = base.exclude_images(())
    elif not fit:
        tile_size = tile_size or 0
    builder = _BankBuilder(predictor, sampler.class_names, base, base_images, fit, adapt, tile_size, examples)

    def embed_examples(processor: EmbeddingProcessor, selected: list[Example]) -> Iterable[Outcome]:
        return progress(processor.embed_examples(selected), "Encoding examples", len(selected))

    def build_bank(outcomes: Iterable[Outcome]) -> Bank:
        for outcome in outcomes:
            if isinstance(outcome, Skipped):
                sampler.record_skipped(outcome.error, outcome.item.image, outcome.item.name)
            else:
                builder.add_image(outcome)
        bank = builder.finish_bank(progress)
        return replace(bank, notes=(*sampler.make_notes(bank), *bank.notes), skipped=tuple(sampler.skipped))

    if not share_ranks or distributed.get_world_size() == 1:
        return build_bank(embed_examples(builder.processor, examples))
    shard = [examples[index] for index in distributed.get_shard_indices(len(examples))]
    outcomes = embed_examples(replace(builder.processor, cache_size=0), shard)
    merged = distributed.gather_in_order([replace(x, image=None) if isinstance(x, Completed) else x for x in outcomes])
    return distributed.run_on_main_process(lambda: build_bank(merged))


class _BankBuilder:
    """Accumulates embeddings in order, and passes each image to the fitter while its encodings are cached."""

    def __init__(
        self,
        predictor: VisualPredictor,
        class_names: Sequence[str],
        base: Bank | None,
        base_images: list[ImageEmbeddings],
        fit: bool,
        adapt: bool,
        forced_tile_size: int | None,
        leading_examples: Sequence[Example],
    ) -> None:
        tile_size = _resolve_tile_size(predictor, leading_examples[:TILE_SAMPLE_SIZE], base, forced_tile_size)
        self.is_tile_automatic = base.is_tile_automatic if base else forced_tile_size is None
        self.model = _get_model_location(predictor.name)
        self.predictor = predictor
        self.class_names = class_names
        self.base = base
        self.processor = EmbeddingProcessor(predictor, tile_size, cache_size=None if fit or base else 0)
        class_count = len({*class_names, *(base.class_names if base else ())})
        self.fitter = BankFitter(predictor, tile_size, class_count, adapt) if fit else None
        self.base_images = base_images
        self.base_images_by_digest = {image.record.digest: image for image in self.base_images}
        self.new_images: list[ImageEmbeddings] = []
        self.seen_names = {name for image in self.base_images for name in image.names if name}

    def add_image(self, outcome: Completed[Example, ImageEmbeddings]) -> None:
        embeddings = outcome.result
        image = outcome.image or outcome.item.open_image(self.predictor)
        if previous := self.base_images_by_digest.pop(embeddings.record.digest, None):
            # The base's marks on this image are kept, except for the classes that the new labels cover.
            self.base_images.remove(previous)
            new_marks = embeddings.record.marks
            relabelled = {*self.class_names, *(mark.name for mark in new_marks)} - {None}
            kept_marks = [mark for mark in previous.record.marks if mark.name not in relabelled]
            merged = Example(image, list(dict.fromkeys([*kept_marks, *new_marks])), embeddings.record.name)
            (embeddings,) = self.processor.process_batch([merged], [image])
        self.new_images.append(embeddings)
        self.seen_names.update(filter(None, embeddings.names))
        if self.fitter and len(self.seen_names) <= MAX_CLASSES:
            self.fitter.add_image(image, embeddings.record, self._assemble_bank)

    def finish_bank(self, progress: ProgressTracker) -> Bank:
        bank = self._assemble_bank()
        if self.fitter is None:
            return _inherit_fit(bank, self.base) if self.base else bank
        if len(bank.prompted_labels) > MAX_CLASSES:
            note = "so this is the plain mean, with the model's own threshold and no estimate."
            return replace(bank, notes=(f"Over {MAX_CLASSES} classes, {note}",))
        notes = self._fit_base_images(self.fitter, bank, progress) if self.base_images else []
        bank = self.fitter.fit_and_calibrate(bank, progress)
        return replace(bank, notes=(*notes, *bank.notes))

    def _fit_base_images(self, fitter: BankFitter, bank: Bank, progress: ProgressTracker) -> list[str]:
        """Pass the base's images to `fitter`, and return a note about those that are missing or have changed."""
        missing = []
        for record in progress([image.record for image in self.base_images], "Encoding earlier examples"):
            if fitter.is_full:
                break
            digest = None
            if record.path:
                with suppress(PetDinoError):
                    image = ImageHandle(self.predictor, record.path)
                    digest = image.digest
            if digest == record.digest:
                fitter.add_image(image, record, lambda: bank)
            else:
                missing.append(record.name)
        note = "Earlier images that are missing or have changed, and so count only in the means"
        return [f"{note}: {len(missing)}, such as {missing[0]}."] if missing else []

    def _assemble_bank(self) -> Bank:
        images = self.base_images + self.new_images
        names = [name for image in images for name in image.names]
        if not any(names):
            raise PetDinoError("There is no example box to make a bank from.")
        base_names = self.base.class_names if self.base else ()
        class_names = tuple(dict.fromkeys(filter(None, [*base_names, *self.class_names, *names])))
        label_by_name = {name: label for label, name in enumerate(class_names)}
        labels = torch.tensor([-1 if name is None else label_by_name[name] for name in names])
        sources = torch.repeat_interleave(torch.tensor([len(image.names) for image in images]))
        vectors = torch.cat([image.vectors for image in images])
        is_positive = labels >= 0
        return Bank(
            class_names=class_names,
            model=self.model,
            fingerprint=self.predictor.fingerprint,
            origins=tuple(image.record for image in images),
            vectors=vectors[is_positive],
            labels=labels[is_positive],
            sources=sources[is_positive],
            negatives=vectors[~is_positive],
            negative_sources=sources[~is_positive],
            tile=self.processor.tile_size,
            is_tile_automatic=self.is_tile_automatic,
        )


def _get_model_location(model: str) -> str:
    """Return a `--model` that is valid from any working directory."""
    path = Path(model).expanduser()
    is_path = path.exists() and model != PUBLISHED and model not in plugins.list_names("models")
    return str(make_absolute(path)) if is_path else model


def _add_default_name(example: Example, number: int) -> Example:
    path = example.image.path if isinstance(example.image, ImageHandle) else example.image
    default_name = Path(path).name if isinstance(path, str | Path) else f"image {number}"
    return replace(example, name=example.name or default_name)


def _resolve_tile_size(
    predictor: VisualPredictor, examples: Sequence[Example], base: Bank | None, tile_size: int | None
) -> int:
    """Return the tile size of `base`, or else `tile_size`, or else one chosen from the examples' headers."""
    check_tile_size(tile_size)
    if base:
        base.check_fingerprint(predictor.fingerprint, predictor.name)
        if tile_size not in (None, base.tile):
            raise UsageError(f"The bank's examples were encoded with --tile {base.tile}, and added ones must be too.")
        return base.tile
    if tile_size is not None:
        return tile_size
    marks = []
    image_sides = []
    for example in examples:
        width, height = example.open_image(predictor).size
        for mark in example.marks:
            if mark.name and not mark.crowd:
                marks.append(validate_mark(mark, (width, height)))
                image_sides.append((width * height) ** 0.5)
    names = [mark.name for mark in marks]
    return choose_tile_size(stack_boxes(marks), torch.tensor(list(map(names.index, names))), torch.tensor(image_sides))


def _split_by_image(bank: Bank) -> list[ImageEmbeddings]:
    names = [*(bank.class_names[label] for label in bank.labels.tolist()), *[None] * len(bank.negatives)]
    vectors = torch.cat([bank.vectors, bank.negatives])
    rows_by_source = defaultdict(list)
    for row, source in enumerate(torch.cat([bank.sources, bank.negative_sources]).tolist()):
        rows_by_source[source].append(row)
    return [
        ImageEmbeddings(record, [names[row] for row in rows_by_source[source]], vectors[rows_by_source[source]])
        for source, record in enumerate(bank.origins)
    ]


def _remove_relabelled_marks(
    images: Iterable[ImageEmbeddings], digests: Container[str], names: Container[str | None]
) -> Iterator[ImageEmbeddings]:
    """Remove the classes of `names` from the images of `digests`, and drop those that have no other mark."""
    for image in images:
        if image.record.digest not in digests:
            yield image
        elif marks := tuple(mark for mark in image.record.marks if mark.name not in names):
            rows = [row for row, name in enumerate(image.names) if name not in names]
            record = replace(image.record, marks=marks)
            yield ImageEmbeddings(record, [image.names[row] for row in rows], image.vectors[rows])


def _inherit_fit(bank: Bank, base: Bank) -> Bank:
    """Keep the adaptation, each class's threshold, and the offset of its fitted prompt from its mean."""
    bank = replace(bank, thresholds=base.thresholds, adaptation=base.adaptation)
    if base.fitted is None:
        return bank
    offsets = torch.zeros(len(bank.class_names), base.fitted.shape[1])
    offsets[base.prompted_labels] = base.fitted - base.means
    return replace(bank, fitted=bank.means + offsets[bank.prompted_labels], box_fit=base.box_fit)
