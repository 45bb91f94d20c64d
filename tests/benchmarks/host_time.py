"""The main thread's time for each image, without a network: python tests/benchmarks/host_time.py

The model returns canned outputs of 900 queries and 80 classes, in batches of 8, for 640x480 JPEGs. On a GPU, top-k and
NMS run on the device; here they run on the main thread, so their time is printed separately.
The loop is what must keep up with a GPU. Writing the outputs, and scoring in `eval`, follow its last batch.
"""

import argparse
import json
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import petdino_core
from petdino_core.detector import Detector
from petdino_core.inference import CandidateBatch, detection, postprocessing
from petdino_core.runtime import Runtime
from petdino_core.structures.boxes import convert_to_xyxy

NAMES = [f"class {index}" for index in range(80)]
QUERY_COUNT = 900
OBJECT_COUNT = 10


class CannedDetector(Detector):
    """Ten queries score above the threshold. The others have low scores and random boxes."""

    name = fingerprint = "canned"
    prompt_kinds = frozenset({"text"})
    threshold = 0.3
    max_batch_size = 8
    runtime = Runtime.choose("cpu", "fp32")

    def __init__(self):
        torch.manual_seed(0)
        centres = torch.rand(8, QUERY_COUNT, 2) * torch.tensor([640, 480])
        self.boxes = convert_to_xyxy(torch.cat([centres, 10 + 200 * torch.rand(8, QUERY_COUNT, 2)], dim=2))
        self.scores = (torch.randn(8, QUERY_COUNT, len(NAMES)) * 0.7 - 5).sigmoid()
        self.scores[:, range(OBJECT_COUNT), range(OBJECT_COUNT)] = 0.8

    def encode(self, image):
        return None

    def predict(self, encoded, prompts):
        raise NotImplementedError

    def predict_batch(self, encodings, prompts):
        count = len(encodings)
        labels = torch.arange(len(NAMES)).expand(count, -1)
        yield CandidateBatch(range(count), self.boxes[:count], self.scores[:count], labels)
        self.last_batch_time = time.thread_time()


def write_dataset(directory, image_count):
    directory.mkdir()
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)).resize((640, 480))
    images = [{"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 480} for index in range(image_count)]
    for record in images:
        image.save(directory / record["file_name"], comment=record["file_name"])
    annotations = [
        {"id": 8 * index + label, "image_id": index, "category_id": label, "bbox": [50 * label, 9, 99, 99]}
        for index in range(image_count)
        for label in range(8)
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


@contextmanager
def time_device_work(durations):
    """Append the duration of each call that a GPU would run asynchronously."""

    def add_timer(module, name):
        function = getattr(module, name)

        def call_timed(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            durations.append(time.thread_time() - start)
            return result

        return mock.patch.object(module, name, call_timed)

    with (
        add_timer(detection, "suppress_on_device"),
        add_timer(detection, "select_best_prompts"),
        add_timer(postprocessing, "select_best_pairs"),
    ):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    image_count = parser.parse_args().images
    torch.set_num_threads(1)
    detector = CannedDetector()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_dataset(root / "warm-up", 8)
        write_dataset(root / "timed", image_count)
        commands = {
            "detect": lambda images: petdino_core.detect_folder(detector, images, NAMES, f"{images}-detect"),
            "eval": lambda images: petdino_core.evaluate(detector, images, "text", out=f"{images}-eval"),
        }
        for name, run_command in commands.items():
            run_command(root / "warm-up")
            device_durations = []
            start = time.thread_time()
            with time_device_work(device_durations):
                run_command(root / "timed")
            seconds = {
                "top-k and NMS": sum(device_durations),
                "the rest of the loop": detector.last_batch_time - start - sum(device_durations),
                "after the loop": time.thread_time() - detector.last_batch_time,
            }
            cells = [f"{label} {1000 * value / image_count:.2f}" for label, value in seconds.items()]
            print(f"{name}, in ms an image: {', '.join(cells)}")


if __name__ == "__main__":
    main()
