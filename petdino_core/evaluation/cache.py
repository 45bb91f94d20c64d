"""The predictions that an interrupted evaluation resumes from, with any number of ranks."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from petdino_core import distributed
from petdino_core.data import Sample
from petdino_core.detector import Detector
from petdino_core.evaluation.metrics import get_settings
from petdino_core.evaluation.planning import Job, Plan
from petdino_core.evaluation.processors import ImagePredictions
from petdino_core.evaluation.results import DETECTION_DTYPE
from petdino_core.extraction.sampling import ExampleSampler
from petdino_core.files import compute_file_digest
from petdino_core.inference.store import Database, ResultStore, share_tables


def compute_cache_key(plan: Plan, job: Job, detector: Detector) -> str:
    """Digest all that determines an image's predictions, but for the image and its labels. It covers no location."""
    settings = get_settings(plan, detector) | {"model": detector.configuration}
    parts: list[object] = [settings, plan.top_k, job.dataset.categories, job.dataset.federated]
    if bank := job.bank:
        tensors = [tensor for tensor in (bank.prompts, bank.negatives, bank.box_fit) if tensor is not None]
        parts += [detector.prepare(bank=bank).fingerprint, *(tensor.numpy() for tensor in tensors)]
    if job.examples:
        indices = ExampleSampler(job.examples, plan.shots, plan.seed, (), False).classes_by_index
        parts += [job.examples.fingerprint, *(compute_sample_digest(job.examples[index]) for index in indices)]
    return _compute_digest(*parts)


def compute_sample_digest(sample: Sample) -> str | None:
    """Return the digest of the image's file, or None if it cannot be read."""
    with suppress(OSError):
        return compute_file_digest(sample.path)
    return None


@contextmanager
def open_store(cache_path: Path) -> Iterator[ResultStore[Sample, ImagePredictions]]:
    """Every rank must enter this block."""
    with ExitStack() as stack:
        database = None

        def open_database() -> None:
            nonlocal database
            cache_path.mkdir(parents=True, exist_ok=True)
            database = stack.enter_context(closing(Database(cache_path / "predictions.sqlite")))

        distributed.run_on_main_process(open_database)
        (table,) = stack.enter_context(share_tables(database, ["predictions"]))
        yield ResultStore(table, _get_sample_key, _encode_predictions, _decode_predictions)


def _get_sample_key(sample: Sample) -> str:
    annotations = sample.annotations()  # The name and the boxes determine Visual-I's examples.
    return _compute_digest(sample.name, compute_file_digest(sample.path), annotations.boxes, annotations.labels)


def _encode_predictions(predictions: ImagePredictions) -> dict[str, Any]:
    rows = b64encode(predictions.rows.tobytes()).decode()
    return {"rows": rows, "examples": predictions.example_indices, "is_example": predictions.is_example_image}


def _decode_predictions(value: dict[str, Any]) -> ImagePredictions:
    rows = np.frombuffer(b64decode(value["rows"]), DETECTION_DTYPE).copy()
    return ImagePredictions(rows, value["examples"], value["is_example"])


def _compute_digest(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())
    return digest.hexdigest()[:20]
