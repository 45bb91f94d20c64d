"""The overhead of `detect` on a directory: python tests/benchmarks/folder.py time|memory [--model M]

time: a run over 12-megapixel JPEGs, a third of them rotated, with every output and annotated image written, against the
model's own time on the same photos already decoded. Both exclude start-up, and they alternate.
memory: the peak resident memory of `petdino detect` with all exports, on 200 and on 2,000 images.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

import petdino_core
from petdino_core.data import read_image
from petdino_core.labelling import FORMATS

NORMALIZED_COIN_BOX = np.array([129, 28, 181, 75]) / [384, 303, 384, 303]


def write_photos(directory, count, size):
    """Write distinct JPEGs of coins, with sensor noise so that they are as large and slow to decode as a phone's."""
    directory.mkdir()
    noise = np.random.default_rng(0).integers(-7, 8, (size[1], size[0], 1))
    photo = np.asarray(Image.fromarray(data.coins()).convert("RGB").resize(size)) * [1, 0.95, 0.8] + noise
    upright = Image.fromarray(photo.clip(0, 255).astype(np.uint8))
    for index in range(count):
        image = upright.transpose(Image.Transpose.ROTATE_90) if index % 3 == 2 else upright.copy()
        image.getexif().update({0x0112: 6 if index % 3 == 2 else 1, 0x010E: f"{directory.name} {index}"})
        image.save(directory / f"{index:04}.jpg", quality=93, exif=image.getexif())
    return (NORMALIZED_COIN_BOX * np.tile(size, 2)).round().tolist()


def measure_time(options, work_directory):
    detector = petdino_core.load(options.model, options.device, options.precision)
    box = write_photos(work_directory / "photos", options.images, (4032, 3024))
    photos = sorted((work_directory / "photos").iterdir())
    prompts = detector.prepare(boxes={"coin": box}, example=photos[0])
    # A box for each coin, even from untrained weights.
    threshold = float(detector.detect(photos[0], prompts, threshold=0).scores[:24].min())

    def time_model(paths):
        seconds = 0
        for image in map(read_image, paths):
            start = time.perf_counter()
            detector.detect(image, prompts, threshold=threshold)
            seconds += time.perf_counter() - start
        return seconds

    model_seconds = time_model(photos[::2])
    start = time.perf_counter()
    summary = petdino_core.detect_folder(
        detector, work_directory / "photos", prompts, work_directory / "out", threshold=threshold
    )
    run_seconds = time.perf_counter() - start
    model_seconds += time_model(photos[1::2])
    assert (summary.image_count, summary.reused_count) == (len(photos), 0)
    print(f"{len(photos)} photos of {photos[0].stat().st_size / 1e6:.1f} MB, {summary.counts.total()} boxes drawn")
    print(f"model alone {model_seconds:.1f} s, whole run {run_seconds:.1f} s: {run_seconds / model_seconds:.3f}x")

    start = time.perf_counter()
    petdino_core.detect_folder(
        detector, work_directory / "photos", prompts, work_directory / "out", threshold=threshold, formats=["coco"]
    )
    print(f"again, adding an export: {time.perf_counter() - start:.2f} s")


def measure_memory(options, work_directory):
    for count in 200, 2000:
        directory = work_directory / str(count)
        box = write_photos(directory, count, (640, 480))
        command = [sys.executable, "-m", "petdino_cli", "detect", directory, "--out", work_directory / f"out{count}"]
        command += ["--model", options.model, "--precision", options.precision, "--format", *FORMATS]
        command += ["--box", "coin=" + ",".join(map(str, box)), "--example", directory / "0000.jpg"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(f"{count} images: {usage.ru_maxrss / 1024:.0f} MiB at the peak", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("metric", nargs="?", choices=["time", "memory"], default="time")
    parser.add_argument("--model", default="lite")
    parser.add_argument("--device")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--images", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        measure = measure_time if options.metric == "time" else measure_memory
        measure(options, Path(work_directory))
