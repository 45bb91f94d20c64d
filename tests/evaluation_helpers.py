"""A dataset with several image sizes, and a comparison of two evaluations' output files."""

import json

import layouts
import numpy as np
import pytest
from PIL import Image

SIZES = [(160, 120), (160, 200), (320, 240), (160, 120), (300, 120), (160, 200), (160, 120), (320, 240)]


def read_json(path):
    return json.loads(path.read_text())


def write_mixed_size_dataset(root):
    """Write validation images of noise with 0 to 2 classes each. Two of the sizes resize to the same shape."""
    shapes = [layouts.SPLITS["val"]["c"], layouts.SPLITS["val"]["d"], layouts.SPLITS["val"]["c"][:2]] * 2
    shapes += [[], layouts.SPLITS["val"]["d"]]
    layouts.write_coco(root, layouts.SPLITS | {"val": {str(index): boxes for index, boxes in enumerate(shapes)}})
    path = root / "annotations/instances_val2017.json"
    document = read_json(path)
    rng = np.random.default_rng(0)
    for record, (width, height) in zip(document["images"], SIZES, strict=True):
        record.update(width=width, height=height)
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(
            root / "val2017" / record["file_name"]
        )
    layouts.write_file(path, document)
    return root


def assert_same_results(actual_directory, expected_directory):
    """Rounding may reorder detections, so each is compared with the nearest one of its image and class."""
    assert read_json(actual_directory / "metrics.json") == read_json(expected_directory / "metrics.json")
    actual, expected = (
        np.array([[r["image_id"], r["category_id"], 1000 * r["score"], *r["bbox"]] for r in read_json(path)])
        for path in (actual_directory / "coco_results.json", expected_directory / "coco_results.json")
    )
    assert len(actual) == len(expected) > 0
    distances = np.abs(actual[:, None] - expected).max(2)
    assert [distances.min(0).max(), distances.min(1).max()] == pytest.approx([0, 0], abs=0.01)
