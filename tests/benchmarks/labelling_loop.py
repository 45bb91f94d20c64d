"""Plays the labelling loop with ground truth as the reviewer: the AP of `select`'s images against random ones.

python tests/benchmarks/labelling_loop.py ../shared/data/{aquarium,bccd,chess} --keep DIR

Each round labels five images of the training split, fits an untiled bank to all labelled images, and scores it on the
validation split. DIR caches the networks' outputs and each finished curve, so the same command resumes. Delete its
curves-*.json files after changing the code.

--tune reads no validation image: it prints the proxy of AP by which `ordering.BASE_CLASS_GAIN` was chosen.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from banks import make_example
from lite import load_cached_lite

from petdino_core import Example, open_dataset
from petdino_core.data import Dataset
from petdino_core.evaluation import score
from petdino_core.files import write_atomically
from petdino_core.inference import ImageHandle, detect_batch
from petdino_core.labelling import ImageResult
from petdino_select import DescriptorProcessor, ImageRegions, choose_regions, find_classes, order_images, ordering

ROUND_SIZE = 5
FINAL_COUNTS = {"select": 15, "random": 25}
POOL_FRACTION = 7 / 8
"""Each seed draws this much of the training images as its pool. On one small pool, `select` is deterministic."""


@dataclass(frozen=True)
class Task:
    class_names: tuple[str, ...]
    examples: list[Example]
    validation: Dataset
    validation_images: list[ImageHandle]


def open_examples(detector, dataset, count):
    examples = []
    for sample in sample_dataset(dataset, count):
        example = make_example(detector, sample, dataset.class_names)
        marks = [mark for mark in example.marks if mark.box[2] > mark.box[0] and mark.box[3] > mark.box[1]]
        examples.append(Example(example.image, marks))
    return examples


def open_task(detector, path, train_count, validation_count):
    """Open each image once, so that its encoding is kept for all seeds."""
    dataset = open_dataset(path)
    examples = open_examples(detector, dataset, train_count)
    validation = sample_dataset(dataset.open_split("val"), validation_count)
    return Task(dataset.class_names, examples, validation, [detector.open(sample.path) for sample in validation])


def sample_dataset(dataset, count):
    return dataset.subset(np.sort(np.random.default_rng(0).permutation(len(dataset))[:count]))


def describe_pool(detector, images, bank):
    """Describe as `petdino select` does: a plain directory without a bank, and otherwise the bank's run."""
    uncertainties = np.zeros(len(images))
    has_class = [[] for _ in images]
    items = [ImageRegions(image.path) for image in images]
    if bank:
        prompts = detector.prepare(bank=bank)
        for index, image in enumerate(images):
            (candidates,) = detect_batch([image], prompts)
            result = ImageResult("", "", image.size, candidates, prompts.thresholds, False, None, prompts.class_names)
            uncertainties[index], _ = result.compute_uncertainty()
            has_class[index] = find_classes(candidates, prompts.thresholds)
            items[index] = ImageRegions(image.path, choose_regions(candidates))
    return uncertainties, np.array(DescriptorProcessor(detector).process_batch(items, images)), has_class


def select_next(description, labelled_indices, seed, count=ROUND_SIZE):
    uncertainties, descriptors, has_class = description
    is_reviewed = np.isin(np.arange(len(descriptors)), labelled_indices)
    return order_images(uncertainties, descriptors, is_reviewed, count, seed, has_class).tolist()


def play_loop(detector, task, strategy, seed):
    """Return the AP and the number of labelled boxes after each round."""
    random = np.random.default_rng([1, seed])
    pool = random.choice(task.examples, round(POOL_FRACTION * len(task.examples)), replace=False)  # In random order.
    indices = []
    bank = None
    curve = []
    for count in range(ROUND_SIZE, FINAL_COUNTS[strategy] + 1, ROUND_SIZE):
        if strategy == "select":
            description = describe_pool(detector, [example.image for example in pool], bank)
            indices += select_next(description, indices, seed)
        else:
            indices = list(range(count))
        bank = detector.make_bank(pool[indices], task.class_names, fit=True, adapt=False, tile=0)
        scores = score(task.validation, [detector.rank(image, bank) for image in task.validation_images])
        curve.append({"AP": scores.metrics["AP"], "boxes": sum(len(example.marks) for example in pool[indices])})
    return curve


def print_tuning(detector, path, train_count, seed_count):
    """Add ten images to five or ten random ones, and print how well they cover the classes, for each constant."""
    dataset = open_dataset(path)
    examples = open_examples(detector, dataset, train_count)
    names = [{mark.name for mark in example.marks} for example in examples]
    has_label = np.array([[name in image_names for name in set().union(*names)] for image_names in names])
    proxies = defaultdict(list)
    for seed in range(seed_count):
        permutation = np.random.default_rng([7, seed]).permutation(len(examples)).tolist()
        first_indices = permutation[: ROUND_SIZE * (1 + seed % 2)]
        bank = detector.make_bank(
            [examples[index] for index in first_indices], dataset.class_names, fit=True, adapt=False, tile=0
        )
        description = describe_pool(detector, [example.image for example in examples], bank)
        selections = {"random": permutation[: len(first_indices) + 10]}
        for gain in 0.25, 1, 1000:
            ordering.BASE_CLASS_GAIN = gain
            selections[f"BASE_CLASS_GAIN {gain}"] = first_indices + select_next(description, first_indices, seed, 10)
        for key, indices in selections.items():
            image_counts = has_label[indices].sum(0)
            proxies[key].append([(image_counts > 0).mean(), np.log1p(image_counts).mean()])
    for key, rows in proxies.items():
        fraction, log_count = np.mean(rows, 0)
        print(f"{path.name}, {key}: {fraction:.0%} of the classes, mean log(1 + image count) {log_count:.2f}")


def print_table(curves, names, seed_count):
    print("Mean AP ± its standard deviation over the seeds (mean number of labelled boxes)\n")
    print("| Set | Order | 5 images | 10 | 15 | 20 | 25 |")
    for name in names:
        for strategy in FINAL_COUNTS:
            cells = []
            for points in zip(*(curves[f"{name} {strategy} {seed}"] for seed in range(seed_count)), strict=True):
                aps = [point["AP"] for point in points]
                box_count = np.mean([point["boxes"] for point in points])
                cells.append(f"{np.mean(aps):.1f} ± {np.std(aps, ddof=1):.1f} ({box_count:.0f}) |")
            print(f"| {name} | {strategy} |", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--train-images", type=int, default=40, help="the size of the training split's sample")
    parser.add_argument("--validation-images", type=int, default=15, help="the size of the validation split's sample")
    parser.add_argument("--keep", help="a directory that caches the networks' outputs and the curves between runs")
    parser.add_argument("--tune", action="store_true", help="compare constants on the training split instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(options.keep or temporary_directory)
        detector = load_cached_lite("fp32", directory)
        if options.tune:
            for path in options.sets:
                print_tuning(detector, path, options.train_images, options.seeds)
            return
        file = directory / f"curves-{options.train_images}-{options.validation_images}.json"
        curves = json.loads(file.read_text()) if file.exists() else {}
        tasks = {
            path.name: open_task(detector, path, options.train_images, options.validation_images)
            for path in options.sets
        }
        for seed in range(options.seeds):
            for name, task in tasks.items():
                for strategy in FINAL_COUNTS:
                    key = f"{name} {strategy} {seed}"
                    if key not in curves:
                        curves[key] = play_loop(detector, task, strategy, seed)
                        with write_atomically(file) as temporary_path:
                            temporary_path.write_text(json.dumps(curves))
                    print(f"{key}:", *(f"{point['AP']:.1f}" for point in curves[key]), flush=True)
    print_table(curves, tasks, options.seeds)


if __name__ == "__main__":
    main()
