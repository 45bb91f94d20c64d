"""Measure indexing time, peak memory and reopening time on synthetic Objects365 files of --boxes and a tenth of it.

python tests/benchmarks/indexing.py [--boxes 10000000] [--keep DIRECTORY]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BOXES_PER_IMAGE = 16
OPEN_SCRIPT = """
import sys
from petdino_core import open_dataset
dataset = open_dataset(sys.argv[1])
assert dataset.box_counts.sum() == int(sys.argv[2]) and len(dataset[len(dataset) - 1].labels)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def write_dataset(root, box_count):
    """Write v2's fields, with the annotations first and shuffled. The images are empty files in one directory."""
    rng = np.random.default_rng(0)
    image_count = box_count // BOXES_PER_IMAGE
    names = [f"objects365_v2_{id:08}.jpg" for id in range(image_count)]
    (root / "train").mkdir(parents=True)
    for name in names:
        (root / "train" / name).touch()
    with (root / "zhiyuan_objv2_train.json").open("w") as file:
        file.write('{"annotations": [')
        for chunk in range(BOXES_PER_IMAGE):
            image_ids = rng.permutation(image_count).tolist()
            boxes = rng.uniform(2, 240, (image_count, 4)).round(10).tolist()
            file.writelines(
                f'{", " if chunk or index else ""}{{"id": {chunk * image_count + index}, "iscrowd": 0, "isfake": 0, '
                f'"area": {box[2] * box[3]}, "isreflected": 0, "bbox": {box}, "image_id": {image}, '
                f'"category_id": {1 + index % 365}}}'
                for index, (image, box) in enumerate(zip(image_ids, boxes, strict=True))
            )
        images = [
            {"id": id, "file_name": f"images/v2/patch{id % 51}/{name}", "width": 640, "height": 480}
            for id, name in enumerate(names)
        ]
        categories = [{"id": id, "name": f"class {id}"} for id in range(1, 366)]
        file.write(f'], "images": {json.dumps(images)}, "categories": {json.dumps(categories)}}}')


def measure_open(root, box_count, cache_directory):
    """Open the data set in a new process. Return the seconds, including start-up, and the peak RSS in GB."""
    command = [sys.executable, "-c", OPEN_SCRIPT, root, str(box_count)]
    start = time.perf_counter()
    peak_kib = subprocess.check_output(command, env=os.environ | {"PETDINO_CACHE": cache_directory})
    return time.perf_counter() - start, int(peak_kib) * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxes", type=int, default=10_000_000)
    parser.add_argument("--keep", type=Path, help="keep the synthetic data sets here for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for box_count in (arguments.boxes // 10, arguments.boxes):
            box_count -= box_count % BOXES_PER_IMAGE
            root = (arguments.keep or Path(temporary_directory)) / str(box_count)
            if not root.exists():
                write_dataset(root, box_count)
            size_gb = (root / "zhiyuan_objv2_train.json").stat().st_size / 1e9
            seconds, peak_gb = measure_open(root, box_count, temporary_directory)
            reopen_seconds, _ = measure_open(root, box_count, temporary_directory)
            print(f"{box_count:,} boxes, {size_gb:.2f} GB: indexed in {seconds:.1f} s and {peak_gb:.2f} GB", end=", ")
            print(f"reopened in {reopen_seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
