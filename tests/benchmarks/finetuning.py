"""`finetune` against banks from the same images: python tests/benchmarks/finetuning.py MODEL DATASET OUT

All get one seeded draw of training images, and are scored on the validation split, which none has seen. Results
that are already in OUT are reused, and an interrupted run resumes.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

import petdino_core
from petdino_core.training import Trainer


def draw_images(dataset_path, image_count, draw):
    """Return labelled training images as a dataset without other splits, so that `finetune` must hold some out."""
    train = petdino_core.open_dataset(dataset_path)
    indices = np.random.default_rng([1, draw]).choice(np.flatnonzero(train.box_counts), image_count, replace=False)
    return replace(train.subset(np.sort(indices)), splits=(train.split,))


def evaluate_bank(model, dataset_path, bank_path):
    detector = petdino_core.load(model, precision="fp32")
    output_directory = bank_path.with_name(f"{bank_path.stem}-evaluation")
    return petdino_core.evaluate(detector, dataset_path, "visual-g", bank=bank_path, out=output_directory).metrics


def measure_finetuning(model, dataset_path, output_directory, image_count=20, draw=0):
    """Print and return the validation metrics after `finetune`, and of `model` with a fitted and a default bank."""
    images = draw_images(dataset_path, image_count, draw)
    run_directory = output_directory / "finetuned"
    trainer = Trainer("finetune", images, run_directory, model=model, precision="fp32")
    assert trainer.splits.is_held_out
    if not (run_directory / "bank.safetensors").exists() and not trainer.run().finished:
        raise SystemExit("Stopped at a checkpoint; the same command resumes.")
    results = {"finetune": evaluate_bank(run_directory, dataset_path, run_directory / "bank.safetensors")}
    for kind, adapt in ("fitted", False), ("default", True):
        if not (bank_path := output_directory / f"{kind}.safetensors").exists():
            petdino_core.load(model, precision="fp32").extract_prompts(images, adapt=adapt).save(bank_path)
        results[f"{kind} bank"] = evaluate_bank(model, dataset_path, bank_path)
    for name, metrics in results.items():
        print(f"{images.name}, {image_count} images, {name}: AP {metrics['AP']:.1f}, AP50 {metrics['AP50']:.1f}")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--draw", type=int, default=0)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("petdino_core.training").setLevel(logging.INFO)
    measure_finetuning(arguments.model, arguments.dataset, arguments.out, arguments.images, arguments.draw)


if __name__ == "__main__":
    main()
