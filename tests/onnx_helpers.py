"""Comparisons between an export and its source model."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from weights import REFERENCE

from petdino_core import Detections

EXAMPLE = Path(__file__).parents[1] / "examples" / "run_onnx.py"
IMAGE = REFERENCE / "images" / "coffee.png"
BOXES = {"cup": [[170, 18, 412, 285]], "other": [[322, 65, 425, 328], [10, 10, 60, 42]]}


def make_full_bank(detector):
    """Return a bank whose fitted prompts, box correction, negatives and thresholds each change the detections."""
    generator = torch.Generator().manual_seed(0)
    bank = detector.prepare(boxes=BOXES, example=IMAGE, negatives=[[400, 200, 590, 390]], tile=0).bank
    fitted = bank.means + 0.3 * torch.randn(bank.means.shape, generator=generator)
    box_fit = 0.02 * torch.randn(bank.means.shape[1] + 1, 5, generator=generator)
    bank = replace(bank, fitted=fitted, box_fit=box_fit)
    scores = detector.detect(IMAGE, bank, 0).scores
    assert 2 < len(scores) < len(detector.detect(IMAGE, replace(bank, negatives=bank.negatives[:0]), 0))
    return bank.with_thresholds(dict.fromkeys(BOXES, float(scores[-2:].mean())))


def assert_same_detections(actual, expected, box_tolerance=0.05, score_tolerance=1e-4):
    """Near ties may be in either order."""
    assert len(actual) == len(expected) > 0
    same_box = np.abs(actual.boxes[:, None] - expected.boxes).max(2) <= box_tolerance
    same_score = np.abs(actual.scores[:, None] - expected.scores) <= score_tolerance
    is_match = same_box & same_score & (actual.labels[:, None] == expected.labels)
    assert is_match.any(0).all() and is_match.any(1).all()


def assert_example_matches(python, export_directory, expected, **tolerances):
    """Run examples/run_onnx.py on `IMAGE`, which must import neither torch nor petdino."""
    command = python, "-X", "importtime", EXAMPLE, export_directory, IMAGE
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert not {line.split("|")[-1].strip() for line in result.stderr.splitlines()} & {"torch", "petdino_core"}
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    boxes = np.float32([row["box"] for row in rows])
    scores = np.float32([row["score"] for row in rows])
    labels = np.int64([expected.class_names.index(row["name"]) for row in rows])
    assert_same_detections(Detections(boxes, scores, labels, expected.class_names), expected, **tolerances)
