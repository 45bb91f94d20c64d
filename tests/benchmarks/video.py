"""Measures counting, tracking, speed and memory on videos that pan and zoom over labelled photos.

python tests/benchmarks/video.py truth            # ground-truth boxes as the detections
python tests/benchmarks/video.py lite --work DIR  # lite on validation photos; DIR keeps its detections
python tests/benchmarks/video.py fit --work DIR   # tracker settings, on training photos
python tests/benchmarks/video.py speed
python tests/benchmarks/video.py memory
"""

import argparse
import itertools
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from trackers.eval.identity import aggregate_identity_metrics, compute_identity_metrics

sys.path.insert(0, str(Path(__file__).parents[1]))

from video_clips import make_windows, project_boxes, render_conveyor, render_windows, write_clip

import petdino_core
from petdino_core.data import read_image
from petdino_core.inference import Database
from petdino_core.labelling import unpack_candidates
from petdino_video import Video, detect_videos
from petdino_video.camera import MotionEstimator
from petdino_video.detection import FrameProcessor
from petdino_video.results import VideoResults
from petdino_video.scene import compute_overlaps
from petdino_video.settings import TrackerSettings
from petdino_video.tracking import Tracker

DATASET_NAMES = "bccd", "aerial"
PROMPT_KINDS = "boxes", "bank"


@dataclass
class Clip:
    video: Video
    windows: np.ndarray
    annotations: object
    motions: list
    """Each frame's time and camera motion."""

    def project_truth(self, min_visible_fraction=0.0):
        boxes = self.annotations.boxes.astype(float)
        return [project_boxes(boxes, window, self.video.size, min_visible_fraction) for window in self.windows]


def open_samples(data_directory, name, split):
    return petdino_core.open_dataset(data_directory / name, split, quiet=True)


def make_clip(path, sample, frame_count, frame_rate, min_scale, seed, max_side=1280):
    photo = read_image(sample.path)
    windows = make_windows(photo.size, frame_count, min_scale, 0.9, seed)
    frame_size = tuple(2 * round(side * min(1, max_side / max(photo.size)) / 2) for side in photo.size)
    if not path.exists():
        write_clip(path, render_windows(photo, windows, frame_size), frame_rate=frame_rate)
    video = Video(path)
    estimator = MotionEstimator()
    motions = [(frame.time, estimator.estimate_motion(frame)) for frame in video.iterate_frames()]
    return Clip(video, windows, sample.annotations(), motions)


def track_clip(clip, candidates_by_frame, thresholds, settings):
    """Return each frame's result, and the number of objects."""
    tracker = Tracker(clip.video.size, clip.video.frame_rate, thresholds, settings)
    with closing(VideoResults(candidates_by_frame[0].class_names, thresholds)) as results:
        for index, (candidates, (seconds, motion)) in enumerate(zip(candidates_by_frame, clip.motions, strict=True)):
            results.add_frame(index, seconds, candidates, tracker.update(candidates, seconds, motion))
        results.add_tracks(tracker.scene.finish_counting())
        return list(results.iterate_frames()), sum(results.count_tracks().values())


def score_identities(truth, frames):
    """Return the counts behind IDF1, at an IoU of 0.5 and whatever the class."""
    rows = [[row for row, track_id in enumerate(frame.track_ids) if track_id] for frame in frames]
    ids = [np.array(frame.track_ids)[kept].astype(int) for frame, kept in zip(frames, rows, strict=True)]
    overlaps = [
        compute_overlaps(boxes[:, None], frame.detections.boxes[kept])
        for (_, boxes), frame, kept in zip(truth, frames, rows, strict=True)
    ]
    return compute_identity_metrics([indices for indices, _ in truth], ids, overlaps)


def measure_truth(options):
    for name in DATASET_NAMES:
        dataset = open_samples(options.data, name, options.split)
        for seed, sample in enumerate(itertools.islice(dataset, options.clips or 8)):
            clip = make_clip(options.work / f"truth-{name}-{options.split}-{seed}.mp4", sample, 60, 10, 0.4, seed, 640)
            truth = clip.project_truth()
            labels = clip.annotations.labels
            candidates = [
                petdino_core.Detections(boxes, np.ones(len(boxes)), labels[indices], dataset.class_names)
                for indices, boxes in truth
            ]
            frames, count = track_clip(clip, candidates, np.full(len(dataset.class_names), 0.5), TrackerSettings())
            expected = len(np.unique(np.concatenate([indices for indices, _ in truth])))
            print(f"{sample.name}: {count} of {expected}, IDF1 {score_identities(truth, frames)['IDF1']:.3f}")


def iterate_lite_cases(options, split):
    """Yield a name, a clip, the candidates in its photo and in each frame, the thresholds, and the true tracks.

    The prompts are three central boxes of the photo's most frequent class, or a bank fitted on training photos.
    """
    detector = petdino_core.load("lite")
    for name in DATASET_NAMES:
        bank_path = options.work / f"{name}.safetensors"
        if not bank_path.exists():
            detector.extract_prompts(open_samples(options.data, name, "train"), shots=4, adapt=False, tile=0).save(
                bank_path
            )
        dataset = open_samples(options.data, name, split)
        for seed, sample in enumerate(list(dataset)[::3][: options.clips or 2]):
            stem = options.work / f"lite-{name}-{split}-{seed}"
            clip = make_clip(stem.with_suffix(".mp4"), sample, 13, 3, 0.7, seed)
            photo = detector.open(sample.path)
            labels = clip.annotations.labels
            label = np.bincount(labels).argmax()
            if not stem.with_suffix(".safetensors").exists():
                boxes = clip.annotations.boxes[labels == label]
                offsets = np.abs((boxes[:, :2] + boxes[:, 2:]) / 2 / photo.size - 0.5).max(1)
                examples = {dataset.class_names[label]: boxes[offsets.argsort()[:3]]}
                detector.prepare(boxes=examples, example=photo, tile=0).bank.save(stem.with_suffix(".safetensors"))
            banks = map(petdino_core.Bank.load, (stem.with_suffix(".safetensors"), bank_path))
            all_prompts = [detector.prepare(bank=bank, tile=0) for bank in banks]
            frames = (detector.open(frame.to_image()) for frame in clip.video.iterate_frames())
            packed = detect_with_cache(stem.with_suffix(".sqlite"), itertools.chain([photo], frames), all_prompts)
            for index, (kind, prompts) in enumerate(zip(PROMPT_KINDS, all_prompts, strict=True)):
                candidates = [unpack_candidates(values[index], prompts.class_names) for values in packed]
                is_prompted = np.isin(np.array(dataset.class_names)[labels], prompts.class_names)
                truth = [(ids[is_prompted[ids]], boxes[is_prompted[ids]]) for ids, boxes in clip.project_truth(0.25)]
                yield (name, kind, sample.name), clip, candidates[0], candidates[1:], prompts.thresholds, truth


def detect_with_cache(path, images, all_prompts):
    """Return each image's packed candidates for each of `all_prompts`, which share its encoding."""
    with closing(Database(path)) as database:
        table = database.open_table("candidates")
        for index, image in enumerate(images):
            if str(index) not in table:
                table[str(index)] = [FrameProcessor(p, 0.01).process_batch([], [image])[0] for p in all_prompts]
        return [table[str(index)] for index in range(len(table))]


def count_confident(candidates, thresholds):
    return int((candidates.scores >= thresholds[candidates.labels]).sum())


def measure_lite(options):
    rows = defaultdict(list)
    for key, clip, still, candidates, thresholds, truth in iterate_lite_cases(options, options.split):
        frames, count = track_clip(clip, candidates, thresholds, TrackerSettings())
        row = count, count_confident(still, thresholds), score_identities(truth, frames)
        rows[key[:2]].append(row)
        print(*key, f"{row[0]} in the video, {row[1]} in the photo, IDF1 {row[2]['IDF1']:.3f}", flush=True)
    for key, values in rows.items():
        counts, still_counts, identities = zip(*values, strict=True)
        score = aggregate_identity_metrics(identities)["IDF1"]
        print(*key, f"in all: {sum(counts)} against {sum(still_counts)}, IDF1 {score:.3f}")


def fit_settings(options):
    """Vary one setting at a time. Scaled thresholds give more cases from the same detections."""
    cases = list(iterate_lite_cases(options, "train"))
    grid = {
        "min_odds_ratio": (0.2, 0.5),
        "min_weighted_iou": (0.1, 0.25),
        "min_weak_iou": (0.5,),
        "min_stationary_iou": (0.35,),
        "min_evidence": (0.5, 2),
        "min_sustained_evidence": (0.5,),
    }
    for change in [{}, *({name: value} for name, values in grid.items() for value in values)]:
        errors = []
        identities = []
        for (_, clip, still, candidates, thresholds, truth), factor in itertools.product(cases, (0.7, 1, 1.3)):
            frames, count = track_clip(clip, candidates, factor * thresholds, replace(TrackerSettings(), **change))
            expected = count_confident(still, factor * thresholds)
            errors.append((count - expected, expected))
            identities.append(score_identities(truth, frames))
        differences, totals = np.transpose(errors)
        print(
            f"{change or 'defaults'}: error {np.abs(differences).sum() / totals.sum():.1%}, bias "
            f"{differences.sum() / totals.sum():+.1%}, IDF1 {aggregate_identity_metrics(identities)['IDF1']:.3f}"
        )


def measure_speed(options):
    """Compare a whole run, with every output, with the model alone on decoded frames."""
    sample = next(iter(open_samples(options.data, "aerial", "val")))
    video = make_clip(options.work / "speed.mp4", sample, 13, 3, 0.7, 0, max_side=1920).video
    detector = petdino_core.load("lite")
    prompts = detector.prepare(boxes={"car": sample.annotations().boxes[:3]}, example=sample.path, tile=0)
    images = [frame.to_image() for frame in video.iterate_frames()]
    start = time.perf_counter()
    detector.detect(images, prompts)
    model_seconds = time.perf_counter() - start
    with TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        detect_videos(detector, video.path, prompts, output_directory, formats=["mot", "cvat-video"])
        run_seconds = time.perf_counter() - start
    print(
        f"{len(images)} frames: model {model_seconds:.1f} s, run {run_seconds:.1f} s, {model_seconds / run_seconds:.1%}"
    )


MEMORY_SCRIPT = """
import resource, sys, tempfile, fake_detector, petdino_video
settings = {"formats": ["mot", "cvat-video"], "lines": [petdino_video.Line(160, 0, 160, 180)]}
with tempfile.TemporaryDirectory() as out:
    (summary,) = petdino_video.detect_videos(fake_detector.FakeDetector(), sys.argv[1], ["red"], out, **settings)
peak_mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(f"{summary.frame_count} frames: {peak_mebibytes:.0f} MiB", summary.counts)
"""


def measure_memory(options):
    tests_directory = Path(__file__).parents[1]
    for frame_count in 300, 3000:
        path = write_clip(options.work / f"conveyor-{frame_count}.mp4", render_conveyor(frame_count), frame_rate=30)
        subprocess.run([sys.executable, "-c", MEMORY_SCRIPT, path], cwd=tests_directory, check=True)


def main():
    commands = {
        "truth": measure_truth,
        "lite": measure_lite,
        "fit": fit_settings,
        "speed": measure_speed,
        "memory": measure_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared/data")
    parser.add_argument("--work", type=Path, help="Keeps the clips and detections. Default: a temporary directory.")
    parser.add_argument("--split", default="val")
    parser.add_argument("--clips", type=int, help="From each data set.")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        options.work = (options.work or Path(directory)).absolute()
        options.work.mkdir(parents=True, exist_ok=True)
        commands[options.command](options)


if __name__ == "__main__":
    main()
