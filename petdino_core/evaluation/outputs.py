"""The output files of an evaluation: metrics, detections and ground truth in COCO format, and the report."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from petdino_core.data import Dataset
from petdino_core.data.images import read_header
from petdino_core.evaluation import report
from petdino_core.evaluation.scoring import Scores, convert_to_xywh, transpose_columns
from petdino_core.files import write_atomically

_CHUNK_SIZE = 10_000


def write_job_files(
    directory: Path, dataset: Dataset, image_indices: Sequence[int], scores: Scores, metrics: dict[str, Any]
) -> None:
    # Integer category ids are kept, so that the results can also be scored against the source's annotation file.
    ids = [category.id for category in dataset.categories]
    category_ids = np.array(ids) if all(isinstance(id, int) for id in ids) else np.arange(1, len(ids) + 1)

    def iterate_records(rows: np.ndarray, **extra_columns: np.ndarray) -> Iterator[dict[str, Any]]:
        columns = {"image_id": dataset.image_ids[rows["image"]], "category_id": category_ids[rows["label"]]}
        columns |= {"bbox": convert_to_xywh(rows["box"]).round(4), **extra_columns}
        for start in range(0, len(rows), _CHUNK_SIZE):
            yield from transpose_columns({key: column[start : start + _CHUNK_SIZE] for key, column in columns.items()})

    with write_atomically(directory / "coco_results.json") as temporary_path, temporary_path.open("w") as file:
        file.write("[")
        for index, record in enumerate(iterate_records(scores.detections, score=scores.detections["score"])):
            file.write((",\n" if index else "\n") + json.dumps(record))
        file.write("\n]\n")
    objects = scores.ground_truth
    object_ids = np.arange(1, len(objects) + 1)
    annotations = iterate_records(objects, id=object_ids, area=objects["area"], iscrowd=objects["crowd"].astype(int))
    ground_truth = {
        "info": {"description": f"{dataset.name} ({dataset.split}), as scored"},
        "images": [_make_image_record(dataset, index, category_ids) for index in image_indices],
        "annotations": list(annotations),
        "categories": [
            {"id": id, "name": category.name} | ({"frequency": category.frequency} if category.frequency else {})
            for id, category in zip(category_ids.tolist(), dataset.categories, strict=True)
        ],
    }
    _write_json(directory / "coco_ground_truth.json", ground_truth)
    _write_json(directory / "metrics.json", metrics, indent=2)
    report.write_report(directory, metrics, **report.describe_scores(dataset, scores))


def write_suite_files(directory: Path, metrics: dict[str, Any]) -> None:
    _write_json(directory / "metrics.json", metrics, indent=2)
    report.write_report(directory, metrics)


def _make_image_record(dataset: Dataset, index: int, category_ids: np.ndarray) -> dict[str, Any]:
    sample = dataset[index]
    width, height = read_header(sample.path).size
    record = {"id": int(dataset.image_ids[index]), "file_name": sample.name, "width": width, "height": height}
    if dataset.federated:
        record["neg_category_ids"] = category_ids[sample.negatives].tolist()
        record["not_exhaustive_category_ids"] = category_ids[sample.not_exhaustive].tolist()
    return record


def _write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=indent) + "\n")
