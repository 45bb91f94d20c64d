"""Chooses each class's score threshold from held-out detections.

F1 is highest where the probability that a detection is correct falls to half of that F1. That probability is modelled
as a logistic function of the score's logit, with a regularized offset for each class, so a class with few detections
gets nearly the shared threshold. The function's ceiling is the fraction of objects that are labelled, so that
unlabelled objects do not raise the thresholds.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from petdino_core.extraction.matching import RankedMatches

_MIN_TRUE_POSITIVES = 3
_MIN_MARGIN = 0.5
"""In logits, below the best correct detection. It applies when the scores are too close together to fit a slope."""
_DETECTIONS_PER_OBJECT = 6
"""Lower-ranked detections are far below any useful threshold, and are not modelled."""


def choose_thresholds(held_out: RankedMatches, default_threshold: float) -> np.ndarray:
    """Return [C] thresholds, which are `default_threshold` below `_MIN_TRUE_POSITIVES` correct detections."""
    target_count = held_out.target_counts.sum()
    class_count = held_out.target_counts.shape[1]
    top = slice(_DETECTIONS_PER_OBJECT * target_count + 10)
    is_correct = held_out.is_correct[top, 0]
    if is_correct.sum() < _MIN_TRUE_POSITIVES:
        return np.full(class_count, default_threshold)
    logits = logit(held_out.scores[top].astype(float).clip(1e-6, 1 - 1e-6))
    centre = np.median(logits[is_correct])
    scale = logits.std() + 0.1
    ceiling, slope, offsets = _fit_curves((logits - centre) / scale, held_out.labels[top], is_correct, class_count)
    f1s = 2 * is_correct.cumsum() / (ceiling * np.arange(1, len(is_correct) + 1) + target_count)
    threshold_logits = centre + scale * (logit(min(1, f1s.max()) / 2) - offsets) / slope
    return expit(threshold_logits.clip(max=logits[is_correct].max() - _MIN_MARGIN)).clip(0.01, 0.99).round(3)


def _fit_curves(
    inputs: np.ndarray, labels: np.ndarray, is_correct: np.ndarray, class_count: int
) -> tuple[float, float, np.ndarray]:
    """Fit P(correct) = ceiling * sigmoid(slope * input + offsets[label]), with weak priors."""

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_ceiling, log_slope, offset = parameters[:3]
        class_offsets = parameters[3:]
        scaled_inputs = np.exp(log_slope) * inputs
        curve = expit(scaled_inputs + offset + class_offsets[labels])
        probabilities = (np.exp(log_ceiling) * curve).clip(1e-300, 1 - 1e-9)
        prior = -2 * log_ceiling + (log_slope - 1) ** 2 + offset**2 / 50 + 2 * (class_offsets**2).sum()
        loss = prior - np.log(np.where(is_correct, probabilities, 1 - probabilities)).sum()

        log_gradients = np.where(is_correct, -1, probabilities / (1 - probabilities))  # By each log probability.
        logit_gradients = log_gradients * (1 - curve)
        shared_gradients = [
            log_gradients.sum() - 2,
            logit_gradients @ scaled_inputs + 2 * (log_slope - 1),
            logit_gradients.sum() + offset / 25,
        ]
        return loss, np.r_[shared_gradients, np.bincount(labels, logit_gradients, class_count) + 4 * class_offsets]

    initial = np.r_[-0.05, 1, np.zeros(1 + class_count)]
    bounds = [(-4, 0), *[(-20, 20)] * (2 + class_count)]
    parameters = minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds).x
    return np.exp(parameters[0]), np.exp(parameters[1]), parameters[2] + parameters[3:]
