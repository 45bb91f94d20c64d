"""`run_pipeline`: order, batching, caching, unreadable images and memory bounds."""

import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from fake_detector import FakeDetector, write_image
from PIL import Image

import petdino_core
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.inference import Completed, ImageHandle, ResultStore, Skipped, image_handle, pipeline, run_pipeline


class SizeProcessor:
    """Returns each image's size, and records its batches."""

    tile_size = 0

    def __init__(self, batch_size=1, workers=2):
        self.predictor = FakeDetector()
        self.predictor.runtime = replace(self.predictor.runtime, batch_size=batch_size, workers=workers)
        self.predictor.get_batch_key = lambda size_wh: size_wh
        self.batches = []

    def open_image(self, path):
        return ImageHandle(self.predictor, path, cache_size=0)

    def process_batch(self, paths, images):
        self.batches.append([image.load_pixels().size for image in images])
        return self.batches[-1]


def write_images(directory, sizes):
    paths = [directory / f"{index}.png" for index in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        Image.new("RGB", size).save(path)
    return paths


def make_store(table):
    return ResultStore(table, lambda path: path.name, list, tuple)


@pytest.mark.parametrize("seed", range(8))
def test_outcomes_keep_input_order_and_batches_share_a_key(tmp_path, seed):
    random = np.random.default_rng(seed)
    sizes = [(int(width), 40) for width in random.choice([30, 50, 70], 60, p=[0.7, 0.25, 0.05])]
    paths = write_images(tmp_path, sizes)
    missing, truncated, *cached = random.choice(60, 12, replace=False).tolist()
    paths[missing].unlink()
    paths[truncated].write_bytes(paths[truncated].read_bytes()[:50])
    table = {paths[index].name: list(sizes[index]) for index in cached}
    batch_size, workers = random.integers(1, 6, 2).tolist()
    processor = SizeProcessor(batch_size, workers)

    outcomes = list(run_pipeline(paths, processor, make_store(table)))

    assert [outcome.item for outcome in outcomes] == paths
    assert {index for index, outcome in enumerate(outcomes) if isinstance(outcome, Skipped)} == {missing, truncated}
    completed = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Completed)}
    assert all(outcome.result == sizes[index] for index, outcome in completed.items())
    assert {index for index, outcome in completed.items() if outcome.image is None} == set(cached)
    assert all(len(set(batch)) == 1 for batch in processor.batches)
    assert max(map(len, processor.batches)) == batch_size and sum(map(len, processor.batches)) == 48
    assert len(table) == 58


def test_results_are_stored_before_they_are_consumed(tmp_path):
    table = {}
    outcomes = run_pipeline(write_images(tmp_path, [(8, 8)] * 9), SizeProcessor(batch_size=4), make_store(table))
    next(outcomes)
    outcomes.close()
    assert sorted(table) == ["0.png", "1.png", "2.png", "3.png"]


@pytest.mark.parametrize(("budget_in_images", "max_alive"), [(0.5, 1), (2, 5)])
def test_decoded_images_are_bounded_in_bytes(tmp_path, monkeypatch, budget_in_images, max_alive):
    monkeypatch.setattr(pipeline, "BUFFER_BYTES", budget_in_images * pipeline.count_image_bytes((100, 100)))
    references, alive_counts, read_image = [], [], image_handle.read_image

    def record_decoding(path):
        image = read_image(path)
        references.append(weakref.ref(image))
        alive_counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(image_handle, "read_image", record_decoding)
    outcomes = run_pipeline(write_images(tmp_path, [(100, 100)] * 40), SizeProcessor(batch_size=16, workers=8))
    assert list(map(lambda outcome: outcome.result, outcomes)) == [(100, 100)] * 40  # noqa: C417 (keeps no outcome)
    assert max(alive_counts) <= max_alive


@pytest.mark.parametrize("option", ["batch_size", "workers"])
def test_zero_batch_size_or_workers_is_rejected(tiny_model, option):
    with pytest.raises(UsageError, match=f"{option} must be at least 1, not 0"):
        petdino_core.load(tiny_model, **{option: 0})


class LimitedMemoryDetector(FakeDetector):
    max_batch_size = 8

    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity

    def encode_batch(self, inputs, prompt_kinds):
        if len(inputs) > self.capacity:
            raise torch.OutOfMemoryError
        return super().encode_batch(inputs, prompt_kinds)


def test_out_of_memory_halves_the_batch_and_is_an_error_at_one(tmp_path):
    image = write_image(tmp_path / "image.png")
    detector = LimitedMemoryDetector(capacity=3)
    assert detector.detect(image, detector.prepare(["red", "blue"], tile=64)).counts() == {"red": 2, "blue": 1}
    assert detector.runtime.batch_size == 2
    with pytest.raises(PetDinoError, match="out of memory at --batch-size 1"):
        LimitedMemoryDetector(capacity=0).detect(image, ["red"])


def test_out_of_memory_in_a_loader_thread_is_retried_with_the_batch(tmp_path):
    detector = FakeDetector()
    image = Image.open(write_image(tmp_path / "image.png"))
    detector.preprocess_image = mock.Mock(side_effect=[torch.OutOfMemoryError, image])
    assert detector.detect([image], ["blue"])[0].counts() == {"blue": 1}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_fallback_to_the_cpu_names_its_cause_if_a_gpu_driver_is_installed(tiny_model, tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert petdino_core.load(tiny_model).runtime.device.type == "cpu"
    assert any(message.startswith("Using the CPU, because CUDA is unavailable: ") for message in caplog.messages)


def test_skipped_image_keeps_no_partly_decoded_pixels(tmp_path, monkeypatch):
    path = write_image(tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:-100])
    references = []
    open_image = Image.open

    def record_opening(file):
        image = open_image(file)
        references.append(weakref.ref(image))
        return image

    monkeypatch.setattr(Image, "open", record_opening)
    (outcome,) = run_pipeline([path], SizeProcessor())
    assert "truncated" in str(outcome.error)
    assert [reference() for reference in references] == [None, None]  # Its header, and then its pixels.
