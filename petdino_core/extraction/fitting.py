"""Fits a bank's prompts and box correction to the candidates of its example images, with the model frozen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_core.backends import apply_linear
from petdino_core.bank import Bank, correct_boxes
from petdino_core.inference.image_handle import ImageHandle, encode_in_batches
from petdino_core.inference.interface import VisualPredictor
from petdino_core.inference.tiling import Window, crop_boxes
from petdino_core.structures.boxes import compute_area, compute_iou
from petdino_core.structures.marks import Mark, stack_boxes
from petdino_core.structures.tensor_table import TensorTable

NEGATIVE, UNMARKED = -1, -2
L2_PENALTY = 0.5
"""On the distance of a prompt from its class's mean."""
RIDGE_PENALTIES = (0.2, 1.0, 5.0)
"""The values tried for the box correction, relative to the features' squared norm."""
MIN_MATCH_IOU = 0.2
MIN_VISIBLE_FRACTION = 0.6
"""A mark with less of its area inside a window is ignored there."""
MAX_UNMARKED_CANDIDATES = 50
"""For each window, by descending score."""
MAX_FITTED_PAIRS = 1_500_000
"""Of a candidate and a class. This bounds the time and memory of a fit."""
UNMARKED_QUANTILE = 0.1
"""An unmarked candidate that scores above this quantile of a class's marked objects is excluded from the fit."""


@dataclass(frozen=True, eq=False)
class MatchedCandidates(TensorTable):
    """Candidates from example images, each matched with the mark that it overlaps most."""

    features: Tensor
    boxes: Tensor
    target_boxes: Tensor
    labels: Tensor
    """[N] the mark's class; or NEGATIVE; or UNMARKED, which may be an unlabelled object."""
    is_best_match: Tensor
    """[N] whether it has the highest score among the candidates with an IoU over 0.5 with its mark."""

    def compute_ious(self, box_fit: Tensor | None = None) -> Tensor:
        boxes = self.boxes if box_fit is None else correct_boxes(self.boxes, self.features, box_fit)
        return compute_iou(boxes, self.target_boxes)


def match_candidates(
    images: Sequence[ImageHandle], marks_by_image: Sequence[Sequence[Mark]], bank: Bank
) -> list[MatchedCandidates]:
    """Predict with the bank's means, and match each image's candidates with its marks."""
    views = [(view, index) for index, image in enumerate(images) for view in image.make_views(bank.tile)]
    tables: list[list[MatchedCandidates]] = [[] for _ in images]
    for indices, encodings in encode_in_batches([view for view, _ in views], {"visual"}):
        passes = defaultdict(list)
        for batch in images[0].predictor.predict_batch(encodings, [bank.means] * len(encodings)):
            assert batch.features is not None
            columns = batch.features.cpu(), batch.boxes.cpu(), batch.scores.amax(2).cpu()
            for position, *outputs in zip(batch.image_indices, *columns, strict=True):
                passes[indices[position]].append(outputs)
        for index in indices:
            view, image_index = views[index]
            features, boxes, scores = map(torch.cat, zip(*passes[index], strict=True))
            table = _match_window(features, boxes, scores, view.window, marks_by_image[image_index], bank)
            tables[image_index].append(table)
    return [MatchedCandidates.concatenate(image_tables) for image_tables in tables]


def fit_bank(predictor: VisualPredictor, bank: Bank, tables: Sequence[MatchedCandidates], ridge: float | None) -> Bank:
    """Fit each prompt to score a candidate by its IoU with an object of that class."""
    candidates = _limit_candidates(MatchedCandidates.concatenate(tables), MAX_FITTED_PAIRS // len(bank.means))
    if not len(candidates):
        return bank
    box_fit = None if ridge is None else _fit_box_correction(candidates, ridge)
    is_class = candidates.labels[:, None] == bank.prompted_labels
    targets = is_class * (2 * candidates.compute_ious(box_fit) - 0.8).clamp(0, 1)[:, None]  # 0 at IoU 0.4, 1 at 0.9
    with torch.no_grad():
        logits = predictor.score(candidates.features, bank.means)
    object_logits = logits.masked_fill(~(is_class & candidates.is_best_match[:, None]), torch.nan)
    is_ambiguous = (candidates.labels == UNMARKED) & (logits >= object_logits.nanquantile(UNMARKED_QUANTILE, 0)).any(1)
    prompts = _fit_prompts(predictor, bank.means, candidates.features[~is_ambiguous], targets[~is_ambiguous])
    return replace(bank, fitted=prompts, box_fit=box_fit)


def choose_ridge_penalty(tables: Sequence[MatchedCandidates]) -> float | None:
    """Cross-validate the box correction. Return None unless it raises the mean IoU by more than 0.003."""
    gains = dict.fromkeys(RIDGE_PENALTIES, 0.0)
    for fold in range(3):
        test = MatchedCandidates.concatenate(tables[fold::3])
        test = test[test.is_best_match & (test.labels >= 0)]
        train = MatchedCandidates.concatenate([table for index, table in enumerate(tables) if index % 3 != fold])
        for ridge in RIDGE_PENALTIES:
            corrected_ious = test.compute_ious(_fit_box_correction(train, ridge))
            gains[ridge] += float((corrected_ious - test.compute_ious() - 0.003).sum())
    best = max(RIDGE_PENALTIES, key=gains.__getitem__)
    return best if gains[best] > 0 else None


def crop_marks(marks: Sequence[Mark], window: Window) -> tuple[Tensor, Tensor]:
    """Return the marks' boxes in the window's coordinates, and which are ignored there: crowds and truncated ones."""
    boxes = crop_boxes(stack_boxes(marks), window)
    is_truncated = compute_area(boxes) < MIN_VISIBLE_FRACTION * compute_area(stack_boxes(marks))
    return boxes, is_truncated | torch.tensor([mark.crowd for mark in marks], dtype=torch.bool)


def _limit_candidates(candidates: MatchedCandidates, count: int) -> MatchedCandidates:
    """Keep `count` candidates: each object's best match first, and then a random sample of the others."""
    if len(candidates) <= count:
        return candidates
    priorities = candidates.is_best_match + torch.rand(len(candidates), generator=torch.Generator().manual_seed(0))
    return candidates[priorities.topk(count).indices]


def _match_window(
    features: Tensor, boxes: Tensor, scores: Tensor, window: Window, marks: Sequence[Mark], bank: Bank
) -> MatchedCandidates:
    """An extra last mark stands for "unmatched". An image without marks is all background."""
    mark_boxes, is_ignored = crop_marks(marks, window)
    ious, mark_indices = F.pad(compute_iou(boxes[:, None], mark_boxes), (0, 1), value=MIN_MATCH_IOU).max(1)
    label_by_name = {name: label for label, name in enumerate(bank.class_names)}
    labels = [label_by_name.get(mark.name or "", NEGATIVE) for mark in marks] + [UNMARKED if marks else NEGATIVE]
    match_scores = scores * (ious > 0.5)
    best_scores = scores.new_zeros(len(labels)).scatter_reduce(0, mark_indices, match_scores, "amax")
    is_best_match = (match_scores > 0) & (match_scores == best_scores[mark_indices])
    is_ignored = F.pad(is_ignored, (0, 1))
    is_matched = mark_indices < len(marks)
    ranks = scores.masked_fill(is_matched, -1).argsort(descending=True, stable=True).argsort()
    is_kept = (is_matched | (ranks < MAX_UNMARKED_CANDIDATES)) & ~is_ignored[mark_indices] & (compute_area(boxes) > 0)
    target_boxes = F.pad(mark_boxes, (0, 0, 0, 1))[mark_indices]
    return MatchedCandidates(features, boxes, target_boxes, torch.tensor(labels)[mark_indices], is_best_match)[is_kept]


def _fit_prompts(predictor: VisualPredictor, means: Tensor, features: Tensor, targets: Tensor) -> Tensor:
    offsets = torch.zeros_like(means, requires_grad=True)
    optimizer = torch.optim.LBFGS([offsets], max_iter=30, history_size=10, line_search_fn="strong_wolfe")
    object_counts = targets.sum(0).clamp(min=1)
    class_weights = (object_counts.mean() / object_counts).sqrt()

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = predictor.score(features, means + offsets)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        loss = (losses * class_weights).sum() + L2_PENALTY * offsets.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return means + offsets.detach()


def _fit_box_correction(candidates: MatchedCandidates, ridge: float) -> Tensor | None:
    """Regress the error's magnitude first, and then its direction, so that accurate boxes are barely moved."""
    candidates = candidates[(candidates.labels >= 0) & (candidates.compute_ious() > 0.5)]
    if not len(candidates):
        return None
    inputs = F.pad(candidates.features, (0, 1), value=1)
    squared_norm = float(candidates.features.square().sum(1).mean())
    sizes = (candidates.boxes[:, 2:] - candidates.boxes[:, :2]).repeat(1, 2)
    shifts = (candidates.target_boxes - candidates.boxes) / sizes
    log_errors = 2 * (10 * shifts.abs().mean(1, keepdim=True) + 0.1).log()  # 0 for an error of 9% of the size
    log_scales = _solve_ridge(inputs, log_errors - log_errors.mean(), 0.4 * squared_norm)
    log_scales[-1] += log_errors.mean()
    weights = (inputs @ log_scales).exp().clamp(1e-4, 1).sqrt()
    return torch.cat([_solve_ridge(inputs * weights, shifts / weights, ridge * squared_norm), log_scales], 1)


def _solve_ridge(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    """Solve ridge regression in its primal or its dual form, whichever has the smaller Gram matrix."""
    is_dual = inputs.shape[0] < inputs.shape[1]
    gram = apply_linear(inputs, inputs) if is_dual else apply_linear(inputs.T, inputs.T)
    factor = torch.linalg.cholesky(gram + (ridge + 1e-4) * torch.eye(len(gram)))
    return inputs.T @ outputs.cholesky_solve(factor) if is_dual else (inputs.T @ outputs).cholesky_solve(factor)
