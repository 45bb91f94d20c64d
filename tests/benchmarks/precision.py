"""The AP difference between a reduced precision and float32: python tests/benchmarks/precision.py MODEL DATASET

Any rounding moves boxes across COCO's IoU thresholds, both ways, which on a few dozen images shifts AP by some tenths.
So the validation split is scored unflipped and with its three flips. The visual protocols sample their examples at
random, so each is run with several seeds.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import petdino_core

FLIPS = [(), (0,), (1,), (0, 1)]
"""The axes to flip: 0 is x and 1 is y."""


def write_flipped_dataset(dataset, axes, directory):
    directory.mkdir()
    images, annotations = [], []
    for index, sample in enumerate(dataset):
        labelled = sample.load()
        Image.fromarray(np.flip(labelled.image, [1 - axis for axis in axes])).save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png"})
        boxes = np.hstack([labelled.boxes[:, :2], labelled.boxes[:, 2:] - labelled.boxes[:, :2]])
        for axis in axes:
            boxes[:, axis] = labelled.image.size[axis] - labelled.boxes[:, 2 + axis]
        for box, label, crowd in zip(boxes.tolist(), labelled.labels.tolist(), labelled.crowd.tolist(), strict=True):
            annotations.append({"image_id": index, "category_id": label, "bbox": box, "iscrowd": int(crowd)})
    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.class_names)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(document))
    return petdino_core.open_dataset(directory / "labels.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dataset")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="the reduced precision")
    arguments = parser.parse_args()
    detectors = [petdino_core.load(arguments.model, precision=name) for name in ("fp32", arguments.precision)]
    train, val = (petdino_core.open_dataset(arguments.dataset, split) for split in ("train", "val"))

    def compute_mean_ap(detector, view, protocol):
        options = {"prompts_from": train} if protocol == "visual-g" else {}
        seeds = range(1 if protocol == "text" else arguments.seeds)
        runs = [petdino_core.evaluate(detector, view, protocol, seed=seed, **options) for seed in seeds]
        return np.mean([run.metrics["AP"] for run in runs])

    with tempfile.TemporaryDirectory() as temporary_directory:
        views = [
            write_flipped_dataset(val, axes, Path(temporary_directory) / str(index)) for index, axes in enumerate(FLIPS)
        ]
        print(f"| Protocol | fp32 | {detectors[1].runtime.precision} | Difference | Unflipped | Each flip |")
        print("|---" * 6 + "|")
        protocols = ["visual-g", "visual-i"]
        if "text" in detectors[0].prompt_kinds:
            protocols.append("text")
        for protocol in protocols:
            exact, reduced = np.array(
                [[compute_mean_ap(detector, view, protocol) for view in views] for detector in detectors]
            )
            first, *others = (f"{difference:+.2f}" for difference in reduced - exact)
            cells = f"{exact.mean():.2f}", f"{reduced.mean():.2f}", f"{(reduced - exact).mean():+.2f}"
            print("|", " | ".join([protocol, *cells, first, ", ".join(others)]), "|", flush=True)


if __name__ == "__main__":
    main()
