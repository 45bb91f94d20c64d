"""Time and peak_gigabytes memory of scoring alone, on synthetic detections at the size of COCO val or LVIS minival.

python tests/benchmarks/scoring.py coco|lvis
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from petdino_core import Detections, open_dataset
from petdino_core.evaluation import score

SIZES = {"coco": (5000, 80, 300), "lvis": (4809, 1203, 9300)}
"""Images, classes, and detections per image."""


def make_random_boxes(rng, count):
    return np.sort(rng.uniform(0, 480, (count, 2, 2)), axis=1).reshape(-1, 4)


def write_dataset(root, images, classes, federated, rng):
    Image.new("RGB", (640, 480)).save(root / "a.png")
    categories = [{"id": id, "name": str(id), "frequency": "rcf"[id % 3]} for id in range(classes)]
    document = {"categories": categories, "images": [], "annotations": []}
    for id in range(images):
        category_ids = rng.choice(classes, 9, replace=False).tolist()
        checked = {"neg_category_ids": category_ids[3:], "not_exhaustive_category_ids": []} if federated else {}
        document["images"].append({"id": id, "file_name": "a.png", "width": 640, "height": 480} | checked)
        for index, (x1, y1, x2, y2) in enumerate(make_random_boxes(rng, 9).tolist()):
            box = {"image_id": id, "category_id": category_ids[index % 3], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            document["annotations"].append(box)
    (root / "labels.json").write_text(json.dumps(document))
    return root / "labels.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=SIZES)
    benchmark = parser.parse_args().benchmark
    rng = np.random.default_rng(0)
    images, classes, count = SIZES[benchmark]
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["PETDINO_CACHE"] = temporary_directory
        dataset = open_dataset(write_dataset(Path(temporary_directory), images, classes, benchmark == "lvis", rng))
        boxes = make_random_boxes(rng, count)
        start = time.perf_counter()
        names = dataset.class_names
        score(
            dataset,
            (Detections(boxes, rng.random(count), rng.integers(classes, size=count), names) for _ in dataset),
        )
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{images * count:,} detections scored in {time.perf_counter() - start:.0f} s and {peak_gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
