"""Score masks from true boxes against LabelMe polygons: python tests/benchmarks/masks.py LABELME_DIRECTORY

Runs `petdino segment`, and reports the IoU of its masks with the polygons, and of each export with its masks.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from supervision import DetectionDataset

from petdino_core import open_dataset
from petdino_core.labelling import load_segmenter
from petdino_masks.conversion import segment_dataset


def read_true_masks(path):
    document = json.loads(path.read_bytes())
    polygons = [np.ravel(shape["points"]).tolist() for shape in document["shapes"]]
    return coco_mask.decode(coco_mask.frPyObjects(polygons, document["imageHeight"], document["imageWidth"])).T.mT > 0


def read_with_pycocotools(path):
    coco = COCO(path)
    return {
        Path(image["file_name"]).stem: [coco.annToMask(annotation) > 0 for annotation in coco.imgToAnns[image_id]]
        for image_id, image in coco.imgs.items()
    }


def read_with_supervision(directory, format_name):
    if format_name == "yolo":
        pairs = [(directory / "images" / split, directory / "labels" / split) for split in ("train", "val")]
        splits = [DetectionDataset.from_yolo(*map(str, (*pair, directory / "data.yaml"))) for pair in pairs]
    elif format_name == "labelme":
        splits = [DetectionDataset.from_labelme(str(directory), str(directory))]
    else:
        splits = [DetectionDataset.from_coco(str(directory / "images"), str(directory / "coco.json"))]
    return {Path(path).stem: detections.mask for split in splits for path, detections in split.annotations.items()}


def print_ious(title, actual, expected):
    pairs = [pair for stem in expected for pair in zip(actual[stem], expected[stem], strict=True)]
    ious = [(first & second).sum() / (first | second).sum() for first, second in pairs]
    print(f"{title}: mean IoU {np.mean(ious):.3f}, lowest {min(ious):.3f}, of {len(ious)} objects")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--mask-model")
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.directory)
    segmenter = load_segmenter(arguments.mask_model)
    true_masks = {Path(sample.name).stem: read_true_masks(arguments.directory / sample.id) for sample in dataset}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = {name: Path(temporary_directory) / name for name in ("coco", "yolo", "labelme")}
        for format_name, directory in directories.items():
            cpu_start = time.process_time()
            segment_dataset([dataset], directory, segmenter, format_name)
            print(f"{format_name}: {time.process_time() - cpu_start:.1f} s of CPU for {len(dataset)} images")
        masks = read_with_pycocotools(directories["coco"] / "coco.json")
        print_ious("Masks against the true polygons", masks, true_masks)
        for format_name, directory in directories.items():
            print_ious(f"{format_name}, read by supervision", read_with_supervision(directory, format_name), masks)


if __name__ == "__main__":
    main()
