"""lite's COCO AP under the paper's two visual protocols, through the code of `petdino eval`.

python tests/benchmarks/lite.py ../shared/data/{aquarium,bccd,chess,coco} [--precision bf16] [--keep DIR]

Without a set, it times a first and a further box on the coins.
"""

import argparse
import hashlib
import tempfile
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

import petdino_core
from petdino_core.files import write_atomically


def load_cached_lite(precision, cache_directory):
    """Load lite with its two networks' outputs cached on disk."""

    def cache_outputs(network):
        def load_outputs(pixels):
            digest = hashlib.sha256(pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()).hexdigest()[:24]
            file = Path(cache_directory) / f"{type(network).__name__}-{precision}-{digest}.pt"
            if not file.exists():
                with write_atomically(file) as temporary_path:
                    torch.save(tree_map(lambda batch: batch[0], network(pixels)), temporary_path)
            return torch.load(file)

        return lambda pixels: default_collate([load_outputs(image) for image in pixels.split(1)])

    lite = petdino_core.load("lite", precision=precision)
    lite.dinov2, lite.detr = cache_outputs(lite.dinov2), cache_outputs(lite.detr)
    return lite


def time_boxes(precision):
    lite = petdino_core.load("lite", precision=precision)
    seconds = []
    for _ in range(5):
        coins = lite.open(Path(__file__).parents[2] / "examples" / "images" / "coins.png")
        for box in (181, 101, 229, 147), (305, 16, 365, 73):
            start = time.perf_counter()
            lite.detect(coins, {"coin": box})
            seconds.append(time.perf_counter() - start)
    print(f"{precision}: first box {sorted(seconds[::2])[2]:.3f} s, further box {sorted(seconds[1::2])[2]:.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", type=Path)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--keep", help="a directory that caches the networks' outputs between runs")
    options = parser.parse_args()
    if not options.sets:
        return time_boxes(options.precision)
    with tempfile.TemporaryDirectory() as temporary_directory:
        lite = load_cached_lite(options.precision, options.keep or temporary_directory)
        print("| Set | Visual-I | with the example ignored | Visual-G |")
        for path in options.sets:
            visual_i, visual_g = (petdino_core.evaluate(lite, path, name).metrics for name in ("visual-i", "visual-g"))
            aps = visual_i["AP"], visual_i["example_ignored"]["AP"], visual_g["AP"]
            print(f"| {path.name} |", *(f"{ap:.2f} |" for ap in aps), flush=True)


if __name__ == "__main__":
    main()
