"""The ablation of the paper's Table 6, reduced for a CPU: python tests/benchmarks/ablation.py DATASET OUT

Trains the `small` recipe with and without IBP and DMD, for each seed, and scores the validation split by all three
protocols. Runs that are already in OUT are not trained again.
"""

import argparse
import statistics
from itertools import product
from pathlib import Path

import petdino_core

PROTOCOLS = ["text", "visual-i", "visual-g"]
SETTINGS = {"steps": 500, "visual_steps": 8, "scratch.short_side": 192, "scratch.long_side": 224}
SETTINGS |= {"validations": 0, "make_bank": False}


def train_and_evaluate(dataset, output_directory, **settings):
    petdino_core.train("small", dataset, output_directory, settings=SETTINGS | settings)
    detector = petdino_core.load(output_directory)
    return [
        petdino_core.evaluate(detector, dataset, name, out=output_directory / name).metrics["AP"] for name in PROTOCOLS
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    print("| IBP | DMD | Text AP | Visual-I AP | Visual-G AP |\n|---|---|---|---|---|")
    for row, (ibp, dmd) in enumerate(product([False, True], repeat=2), 1):
        runs = [
            train_and_evaluate(arguments.dataset, arguments.out / f"row-{row}-seed-{seed}", ibp=ibp, dmd=dmd, seed=seed)
            for seed in range(arguments.seeds)
        ]
        cells = [f"{statistics.mean(aps):.1f} ({min(aps):.1f} to {max(aps):.1f})" for aps in zip(*runs, strict=True)]
        print("|", " | ".join(["yes" if ibp else "no", "yes" if dmd else "no", *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
