"""Measures default banks: their AP with and without the adaptation, their thresholds and their estimates.

python tests/benchmarks/banks.py ../shared/data                  every task of `TASKS`, and the estimate's constants
python tests/benchmarks/banks.py ../shared/data --task chess:5:3 three draws of five images
python tests/benchmarks/banks.py ../shared/data --tune           scores other training images, for choosing settings
python tests/benchmarks/banks.py ../shared/data --time           times a bank from 20 images, and detection with it
"""

import argparse
import pickle
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import estimates
import numpy as np
from lite import load_cached_lite

import petdino_core
from petdino_core import Example, Mark, open_dataset
from petdino_core.bank import ExampleRecord
from petdino_core.evaluation import score
from petdino_core.extraction import cross_validation
from petdino_core.extraction.matching import match_detections

TASKS = [
    *(f"{name}:{image_count}:3" for name in ("cards", "pothole") for image_count in (5, 20)),
    *(f"{name}:5:3" for name in ("aquarium", "bccd", "chess")),
    *(f"{name}:all:1" for name in ("aquarium", "bccd", "chess")),
]
MAX_TUNING_IMAGES = 30


def make_example(detector, sample, class_names):
    annotations = sample.annotations()
    rows = zip(annotations.labels, annotations.boxes.tolist(), annotations.crowd, strict=True)
    return Example(
        detector.open(sample.path), [Mark(class_names[label], tuple(box), crowd) for label, box, crowd in rows]
    )


def match_example(detections, example, bank):
    record = ExampleRecord("", None, "", tuple(example.marks))
    return match_detections(detections, record, np.ones(len(bank.class_names), bool))


def split_dataset(path, image_count, draw, is_tuning):
    """Return the images from which a bank samples, and those that it is scored on."""
    dataset = open_dataset(path)
    labelled = np.flatnonzero(dataset.box_counts)
    random = np.random.default_rng([1, draw])
    chosen = (
        np.arange(len(dataset)) if image_count == "all" else random.choice(labelled, int(image_count), replace=False)
    )
    if not is_tuning:
        return dataset.subset(chosen), dataset.open_split("val")
    others = random.permutation(np.setdiff1d(labelled, chosen))[:MAX_TUNING_IMAGES]
    return dataset.subset(chosen), dataset.subset(others)


def measure_bank(detector, domain, train, test):
    """Return a record for `estimates.print_report`, with the metrics of `eval --bank` added."""
    start = time.process_time()
    with (
        patch.object(cross_validation, "calibrate_bank", wraps=cross_validation.calibrate_bank) as calibrate_bank,
        patch.object(cross_validation, "RankedMatches", wraps=cross_validation.RankedMatches) as rank_matches,
    ):
        bank = detector.extract_prompts(train)
    record = {"domain": domain, "kind": bank.kind, "estimate": bank.estimate, "seconds": time.process_time() - start}
    if calibrate_bank.called:
        record["held_out_single"] = calibrate_bank.call_args.args[1]
        record["held_out_multi"] = rank_matches.call_args_list[["plain", "fitted", "adapted"].index(bank.kind)].args[0]
        record["default_threshold"] = calibrate_bank.call_args.kwargs["default_threshold"]
        record["example_counts"] = bank.count_examples()

    prompts = detector.prepare(bank=bank)
    unadapted_prompts = detector.prepare(bank=bank.remove_adaptation())
    ranked, unadapted = [], []
    record |= {"evaluation_single": [], "evaluation_multi": []}
    for sample in test:
        example = make_example(detector, sample, test.class_names)
        ranked.append(detector.rank(example.image, prompts))
        unadapted.append(detector.rank(example.image, unadapted_prompts))
        record["evaluation_multi"].append(match_example(ranked[-1], example, bank))
        record["evaluation_single"].append(match_example(detector.detect(example.image, prompts, 0), example, bank))
    metrics = score(test, ranked).metrics
    return record | {"AP": metrics["AP"], "AP50": metrics["AP50"], "unadapted AP": score(test, unadapted).metrics["AP"]}


def run_tasks(detector, options, records_directory):
    """Run the first draw of every task, then the second, and so on. A stored record is not computed again."""
    tasks = [task.split(":") for task in options.tasks or TASKS]
    if options.tune:
        tasks = [task for task in tasks if task[1] != "all"]
    records_by_task = defaultdict(list)
    for draw in range(max(int(draw_count) for *_, draw_count in tasks)):
        for name, image_count, _ in (task for task in tasks if draw < int(task[2])):
            path = records_directory / f"{name}-{image_count}-{draw}.pkl"
            if not path.exists():
                splits = split_dataset(options.data / name, image_count, draw, options.tune)
                path.write_bytes(pickle.dumps(measure_bank(detector, name, *splits)))
            record = pickle.loads(path.read_bytes())
            records_by_task[name, image_count].append(record)
            stated = record["estimate"].ap50 if record["estimate"] else "nothing"
            print(
                f"{path.stem}: AP {record['AP']:.1f} {record['kind']}, {record['unadapted AP']:.1f} unadapted;", end=" "
            )
            print(f"AP50 {record['AP50']:.1f}, stated {stated}; {record['seconds']:.0f} CPU seconds", flush=True)
    return records_by_task


def time_bank(detector, path):
    train, test = split_dataset(path, 20, 0, is_tuning=True)
    start = time.perf_counter()
    bank = detector.extract_prompts(train)
    print(f"{bank.kind} bank from {len(bank.origins)} images: {time.perf_counter() - start:.0f} s", flush=True)
    seconds = defaultdict(list)
    for sample in test.subset(range(5)):
        for prompts in map(detector.as_prompts, (bank, bank.remove_adaptation())):
            start = time.perf_counter()
            image = detector.open(sample.path)
            detector.detect(image, prompts)
            encoded = time.perf_counter()
            detector.detect(image, prompts)
            seconds[prompts.bank.kind].append((encoded - start, time.perf_counter() - encoded))
    for kind, rows in seconds.items():
        first, again = np.median(rows, 0)
        print(f"{kind}: {first:.3f} s an image, and {again:.3f} s once it is encoded")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("--task", action="append", dest="tasks", help="SET:IMAGES:DRAWS; IMAGES 'all' is 16 a class")
    parser.add_argument("--tune", action="store_true", help="never read a validation split")
    parser.add_argument("--time", action="store_true", help="measure wall time on chess, with no cache")
    parser.add_argument("--model", default="lite")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--keep", help="a directory that caches the outputs of lite's networks between runs")
    parser.add_argument("--records", help="a directory that keeps each bank's matches, for one model and one split")
    options = parser.parse_args()
    if options.time:
        return time_bank(petdino_core.load(options.model, precision=options.precision), options.data / "chess")
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.model == "lite":
            detector = load_cached_lite(options.precision, options.keep or temporary_directory)
        else:
            detector = petdino_core.load(options.model, precision=options.precision)
        records_directory = Path(options.records or temporary_directory)
        records_directory.mkdir(parents=True, exist_ok=True)
        records_by_task = run_tasks(detector, options, records_directory)
    print("\n| Set | Images | Draws | AP, unadapted | AP | Lowest | Highest | AP50 |")
    for (name, image_count), records in records_by_task.items():
        unadapted, aps, ap50s = ([record[key] for record in records] for key in ("unadapted AP", "AP", "AP50"))
        figures = np.mean(unadapted), np.mean(aps), min(aps), max(aps), np.mean(ap50s)
        print(f"| {name} | {image_count} | {len(records)} |", *(f"{figure:.1f} |" for figure in figures))
    estimates.print_report([x for records in records_by_task.values() for x in records if "held_out_multi" in x])


if __name__ == "__main__":
    main()
