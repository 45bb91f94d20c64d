"""Training's sampling of images, augmentations and captions."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import synthetic_dataset
import weights
from PIL import Image

import petdino_core
from petdino_core.checkpoints.checkpoint import read_tokenizer
from petdino_core.data import LabelledImage
from petdino_core.progress import no_progress
from petdino_core.tokenization import MAX_TOKENS, CaptionTokenizer
from petdino_core.training import MicroBatchIndices, Schedule, read_settings
from petdino_core.training.augmentation import augment_image, compose_image, sample_crop, sample_short_side
from petdino_core.training.batches import BatchLoader
from petdino_core.training.image_scan import scan_images
from petdino_core.training.recipe import RECIPE_DIRECTORY, Recipe


def get_sorted_indices(micro_batches):
    return sorted(np.concatenate([micro_batch.indices for micro_batch in micro_batches]))


@pytest.mark.parametrize("world_size", [1, 2, 3, 5, 8, 16])
def test_step_has_same_images_for_any_world_size(world_size):
    single_rank_schedule = Schedule(Recipe(), [100, 50], 1)
    schedule = Schedule(Recipe(), [100, 50], world_size)
    for step in range(8):
        shards = [schedule.get_micro_batches(step, rank) for rank in range(world_size)]
        assert all(shards)
        micro_batches = [micro_batch for shard in shards for micro_batch in shard]
        assert len({micro_batch.dataset_index for micro_batch in micro_batches}) == 1
        assert all(2 <= len(micro_batch.indices) <= 4 for micro_batch in micro_batches)
        expected_indices = get_sorted_indices(single_rank_schedule.get_micro_batches(step, 0))
        assert len(expected_indices) == 32
        assert get_sorted_indices(micro_batches) == expected_indices


@pytest.mark.parametrize("is_grouped", [False, True])
def test_epoch_covers_every_image_of_every_dataset(is_grouped):
    sizes = [640, 320, 40]
    schedule = Schedule(Recipe(), sizes, 1, [np.linspace(0.5, 2, size) for size in sizes] if is_grouped else None)
    batches = [batch for step in range(schedule.steps_per_epoch) for batch in schedule.get_micro_batches(step, 0)]
    assert Counter(batch.dataset_index for batch in batches) == {0: 160, 1: 80, 2: 16}
    assert len({(batch.dataset_index, index) for batch in batches for index in batch.indices}) == 1000


@pytest.mark.parametrize("name", [f"swin-{size}-{data}" for size in "tl" for data in ("o365", "mix", "coco-lvis")])
def test_paper_recipes_match_published_settings(name):
    recipe = read_settings(Recipe, name, RECIPE_DIRECTORY, {})
    schedule = Schedule(recipe, [32_000], 8)
    rates = [schedule.get_learning_rate(step) for step in (0, 1000, 7999, 8000, 10_999, 11_000)]
    assert schedule.step_count == 12_000
    assert rates == pytest.approx([1e-5, 1e-4, 1e-4, 1e-5, 1e-5, 1e-6])
    assert [recipe.is_text_step(step) for step in range(18)] == ([False] * 8 + [True]) * 2
    assert ("large" in recipe.model) == name.startswith("swin-l")


def test_padding_is_under_8_percent_on_coco(shared):
    dataset = petdino_core.open_dataset(shared / "data/coco")
    recipe = Recipe()
    schedule = Schedule(recipe, [len(dataset)], 8, [scan_images(dataset, no_progress).aspect_ratios])
    config = replace(weights.TINY, short_side=200, long_side=333)
    loader = BatchLoader([dataset], recipe, config, CaptionTokenizer(read_tokenizer(None)))
    batches = [loader.load_batch(schedule.get_micro_batches(step, 0)[0]) for step in range(schedule.steps_per_epoch)]
    padded_count = sum(int(batch.padding_mask.sum()) for batch in batches if batch.padding_mask is not None)
    assert padded_count / sum(batch.pixels[..., 0].numel() for batch in batches) < 0.08


def test_short_sides_range_from_480_to_800():
    rng = np.random.default_rng(0)
    assert {sample_short_side(rng, 800, 0.6) for _ in range(300)} == set(range(480, 801, 32))


def test_augmented_boxes_stay_aligned_with_objects():
    rng = np.random.default_rng(0)
    for _ in range(60):
        width, height = rng.integers(60, 300, 2)
        x, y = rng.integers(0, width - 30), rng.integers(0, height - 30)
        box = np.array([[x, y, rng.integers(x + 20, width), rng.integers(y + 20, height)]])
        image = Image.new("RGB", (width, height))
        image.paste("white", tuple(box[0]))
        labelled_image = LabelledImage(
            image, box.repeat(2, 0).astype(np.float32), np.array([3, 4]), np.array([False, True])
        )
        result = augment_image(labelled_image, rng, 128, 200, flip=True, crop=sample_crop(rng))
        object_box = result.image.convert("L").point(lambda value: 255 * (value > 127)).getbbox()
        assert result.labels.tolist() in ([3], [])
        if len(result.boxes) and object_box:
            assert result.boxes[0] == pytest.approx(object_box, abs=1)
        else:
            assert object_box is None or min(object_box[2] - object_box[0], object_box[3] - object_box[1]) <= 1


@pytest.mark.parametrize("source_count", [1, 4])
def test_composed_boxes_stay_aligned_with_objects(source_count):
    rng = np.random.default_rng(0)
    colors = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)])
    box_count = 0
    for _ in range(40):
        sources = []
        for label in range(source_count):
            size_wh = rng.integers(60, 300, 2)
            box = np.r_[rng.integers(0, size_wh // 2), rng.integers(size_wh // 2 + 20, size_wh + 1)]
            image = Image.new("RGB", tuple(size_wh))
            image.paste(tuple(colors[label]), tuple(box))
            sources.append(LabelledImage(image, box[None].astype(np.float32), np.array([label]), np.array([False])))
        result = compose_image(sources, rng, 128, 200, zoom=1.5)
        for box, label in zip(result.boxes, result.labels, strict=True):
            is_object = (np.abs(np.asarray(result.image) - colors[label]) < 100).all(2)
            assert box == pytest.approx(Image.fromarray(is_object).getbbox(), abs=1.5)
            box_count += 1
    assert box_count > 25 * source_count


def sample_text_targets(dataset, **overrides):
    """Return (sample, target) pairs of a text step on the whole dataset, for 12 seeds."""
    recipe = Recipe(crop=False, **overrides)
    loader = BatchLoader([dataset], recipe, weights.TINY, CaptionTokenizer(read_tokenizer(None)))
    batches = [loader.load_batch(MicroBatchIndices(8, 0, np.arange(len(dataset)), seed)) for seed in range(12)]
    return [pair for batch in batches for pair in zip(dataset, batch.targets, strict=True)]


def test_captions_have_present_and_absent_classes_within_token_limit(tmp_path, monkeypatch):
    colours = {f"a rather long name, number {number}": "red" for number in range(200)}
    monkeypatch.setattr(synthetic_dataset, "COLORS", colours | {"🦒": "red"})
    dataset = petdino_core.open_dataset(synthetic_dataset.write_dataset(tmp_path / "dataset", images=4))
    pairs = sample_text_targets(dataset)
    for sample, target in pairs:
        assert sorted(target.labels.tolist()) == sorted(sample.labels)
        assert {*sample.labels} < {*target.prompt_labels}
        assert 200 not in target.prompt_labels  # BERT cannot tokenize the emoji.
        assert sum(len(phrase.token_ids) for phrase in target.phrases) + 2 <= MAX_TOKENS
    assert len({len(target.prompt_labels) for _, target in pairs}) > 3


def test_partial_captions_drop_boxes_of_omitted_classes(tmp_path):
    dataset = petdino_core.open_dataset(synthetic_dataset.write_dataset(tmp_path / "dataset", images=6))
    pairs = sample_text_targets(dataset, partial_captions=1)
    assert any(len(sample.labels) == 2 and len(target.prompt_labels) == 1 for sample, target in pairs)
    for sample, target in pairs:
        assert target.labels.tolist() == [label for label in sample.labels if label in target.prompt_labels]
