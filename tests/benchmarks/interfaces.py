"""Every interface, with every model, on shapes large and small: python tests/benchmarks/interfaces.py [MODEL ...]

swin-t and swin-l stand for those architectures with untrained weights. Commands are timed from start to exit.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
import peers
import synthetic_dataset
import weights

import petdino_core

SIZES = [(64, 64), (640, 480), (3024, 4032), (1920, 1080), (7350, 150)]
IMAGE_COUNT = 4


def time_python(model):
    detector, source_image = (
        petdino_core.load(model),
        Image.open(weights.REFERENCE / "images" / "coffee.png").convert("RGB"),
    )
    prompts = detector.prepare(boxes={"cup": [[170, 18, 412, 285]]}, example=source_image, tile=0)
    for size in SIZES:
        image, start = source_image.resize(size), time.perf_counter()
        detector.detect(image, prompts)
        print(f"  detect() on a new shape, {size[0]}x{size[1]}".ljust(48), f"{time.perf_counter() - start:6.2f} s")


def time_commands(model, dataset_file, out):
    commands = {
        "extract-prompts --plain": ["extract-prompts", dataset_file, "--plain", "--out", out / "bank.safetensors"],
        "detect": ["detect", dataset_file.parent, "--bank", out / "bank.safetensors", "--out", out / "found"],
        "eval --protocol visual-i": [
            "eval",
            dataset_file,
            "--protocol",
            "visual-i",
            "--precision",
            "auto",
            "--out",
            out / "ap",
        ],
    }
    for name, arguments in commands.items():
        seconds, megabytes, _ = peers.measure_process(
            [sys.executable, "-m", "petdino_cli", *arguments, "--model", model]
        )
        print(f"  petdino {name}".ljust(48), f"{seconds:6.2f} s {megabytes:6.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["lite", "swin-t", "swin-l"])
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, model = Path(temporary_directory), name
            if name in peers.SWIN:
                weights.save_seeded_model(name, model := directory)
            print(f"{name} (commands on {IMAGE_COUNT} images)")
            time_python(model)
            time_commands(model, synthetic_dataset.write_dataset(directory / "set", IMAGE_COUNT), directory)


if __name__ == "__main__":
    main()
