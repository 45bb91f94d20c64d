"""Measures lite's F1 from one example box a class at the default threshold, and fits `TERM_WEIGHTS`.

python tests/benchmarks/one_example.py measure ../shared/data/{bccd,chess,aquarium,cards} [--split val] [--keep DIR]
python tests/benchmarks/one_example.py fit ../shared/data/{bccd,chess,aquarium,cards} [--keep DIR]

The examples are random boxes of the training split. `fit` uses no other split.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from banks import make_example, match_example
from lite import load_cached_lite

from petdino_core import Detections, Example, open_dataset
from petdino_core.bank import Bank
from petdino_core.structures import compute_area, compute_iou
from petdino_lite.detector import DirectCandidates
from petdino_lite.direct_scoring import OTHER_CLASS_IOU, TERM_WEIGHTS

TEST_IMAGE_COUNT = 4
FIT_ROUNDS = 3


@dataclass
class Task:
    examples: list[Example]
    test_examples: list[Example]
    bank: Bank


def open_examples(lite, dataset, count):
    dataset = dataset.subset(np.sort(np.random.default_rng(0).permutation(len(dataset))[:count]))
    examples = [make_example(lite, sample, dataset.class_names) for sample in dataset]
    return [
        Example(x.image, [mark for mark in x.marks if min(np.subtract(mark.box[2:], mark.box[:2])) > 4])
        for x in examples
    ]


def draw_task(lite, pool, test_pool, seed, box_count):
    """Draw `box_count` boxes of each class, from different images, and other images to test on."""
    rng = np.random.default_rng(seed)
    test_examples = [test_pool[index] for index in rng.permutation(len(test_pool))[:TEST_IMAGE_COUNT]]
    shuffled = [pool[index] for index in rng.permutation(len(pool)) if pool[index] not in test_examples]
    class_names = sorted({mark.name for example in (*pool, *test_pool) for mark in example.marks})
    examples = []
    for name in class_names:
        for example in [x for x in shuffled if any(mark.name == name for mark in x.marks)][:box_count]:
            marks = [mark for mark in example.marks if mark.name == name]
            examples.append(Example(example.image, [marks[rng.integers(len(marks))]]))
    return Task(examples, test_examples, lite.make_bank(examples, class_names, tile=0))


def compute_f1(matches, threshold=0):
    is_correct = np.concatenate([image.is_correct[image.detections.scores >= threshold, 0] for image in matches])
    return 2 * is_correct.sum() / (len(is_correct) + sum(len(image.target_labels) for image in matches))


def measure_set(lite, name, tasks):
    """Also count false boxes over 40% of an image, and objects that a class alone detects but no class then does."""
    f1s = []
    scene_count = alone_count = lost_count = 0
    for task in tasks:
        matches = [match_example(lite.detect(x.image, task.bank), x, task.bank) for x in task.test_examples]
        f1s.append(compute_f1(matches))
        for example, image in zip(task.test_examples, matches, strict=True):
            areas = compute_area(torch.from_numpy(image.detections.boxes)) / np.prod(example.image.size)
            scene_count += int((areas[~image.is_correct[:, 0]] > 0.4).sum())
        test_example = task.test_examples[0]
        for example in task.examples[:3]:
            bank = lite.make_bank([example], task.bank.class_names, tile=0)
            alone = match_example(lite.detect(test_example.image, bank), test_example, bank)
            boxes = torch.from_numpy(alone.detections.boxes[alone.is_correct[:, 0]])
            ious = compute_iou(boxes[:, None], torch.from_numpy(matches[0].detections.boxes))
            alone_count += len(boxes)
            lost_count += int((~(ious > OTHER_CLASS_IOU).any(1)).sum())
    print(
        f"{name}: F1 {np.mean(f1s):.3f} (median {np.median(f1s):.2f}, {min(f1s):.2f} to {max(f1s):.2f}); "
        f"{scene_count} scene boxes; {lost_count} of {alone_count} detections lost to added classes",
        flush=True,
    )


def fit_weights(lite, tasks_by_set):
    """Regress whether each detection is correct on its terms. Suppression depends on the weights, so this iterates."""
    encodings = {}
    outputs = {}
    for task in (task for tasks in tasks_by_set for task in tasks):
        for example in task.test_examples:
            if example not in encodings:
                encodings[example] = lite.encode(example.image.load_pixels())
            outputs[id(task), example] = DirectCandidates(encodings[example], task.bank.prompts)

    def detect_objects(task, example, weights):
        candidates = outputs[id(task), example]
        boxes = candidates.boxes * encodings[example].pixels_per_token
        scores, columns = candidates.compute_scores(weights).max(1)
        rows = scores.argsort(descending=True)[: min(3 * len(example.marks) + 8, int((scores > 0).sum()))]
        labels = task.bank.prompted_labels[columns[rows]]
        detections = Detections(boxes[rows].numpy(), scores[rows].numpy(), labels.numpy(), task.bank.class_names)
        return match_example(detections, example, task.bank), candidates.terms[rows, columns[rows]]

    weights = torch.tensor(
        [{"layout": 5.0, "appearance": 5.0, "size_error": -1.0, "bias": -8.0}.get(name, 0) for name in TERM_WEIGHTS]
    )
    samples = []
    for _ in range(FIT_ROUNDS):
        for tasks in tasks_by_set:
            results = [detect_objects(task, example, weights) for task in tasks for example in task.test_examples]
            targets = torch.cat([torch.from_numpy(matches.is_correct[:, 0]) for matches, _ in results])
            samples.append((torch.cat([terms for _, terms in results]), targets.float()))
        weights = fit_logistic_regression(samples)

    # The bias puts the best mean F1 from one box a class at the model's default threshold.
    single_tasks = [task for tasks in tasks_by_set for task in tasks if task.bank.count_examples().max() == 1]
    matches = [[detect_objects(task, x, weights)[0] for x in task.test_examples] for task in single_tasks]
    best = max(torch.arange(-3, 0, 0.1), key=lambda logit: sum(compute_f1(x, float(logit.sigmoid())) for x in matches))
    weights[-1] += torch.tensor(lite.threshold).logit() - best
    print({name: round(float(weight), 2) for name, weight in zip(TERM_WEIGHTS, weights, strict=True)})


def fit_logistic_regression(samples):
    """Each pair of terms [N, T] and targets [N] has the same weight in the loss."""
    weights = torch.zeros(len(TERM_WEIGHTS), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        losses = [F.binary_cross_entropy_with_logits(terms @ weights, targets) for terms, targets in samples]
        loss = torch.stack(losses).mean() + 1e-5 * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--split", default="train", help="the split that `measure` detects in")
    parser.add_argument("--images", type=int, default=30, help="of the training split; half as many of another")
    parser.add_argument("--draws", type=int, help="default: 18 for `fit`, and 12 for `measure`")
    parser.add_argument("--keep", help="a directory that caches the networks' outputs between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        lite = load_cached_lite("fp32", options.keep or temporary_directory)
        tasks_by_set = []
        for path in options.sets:
            dataset = open_dataset(path)
            test_pool = pool = open_examples(lite, dataset, options.images)
            if options.action == "fit":
                box_counts = np.resize([1, 1, 3], options.draws or 18)
                tasks_by_set.append([draw_task(lite, pool, pool, [0, i], count) for i, count in enumerate(box_counts)])
                continue
            if options.split != "train":
                test_pool = open_examples(lite, dataset.open_split(options.split), options.images // 2)
            tasks = [draw_task(lite, pool, test_pool, [1, draw], 1) for draw in range(options.draws or 12)]
            measure_set(lite, path.name, tasks)
        if tasks_by_set:
            fit_weights(lite, tasks_by_set)


if __name__ == "__main__":
    main()
