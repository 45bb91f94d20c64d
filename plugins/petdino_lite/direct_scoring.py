"""Scores candidates for example boxes that are used directly, with no fit and no calibrated thresholds.

Each class is scored without reference to the others, so a new class can take over a box, but cannot lower its score.
`tests/benchmarks/one_example.py` fits `TERM_WEIGHTS`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_core.structures import apply_nms
from petdino_lite.template_matching import Templates

TERM_WEIGHTS = {
    "appearance": 3.42,
    "appearance_gap": 1.68,
    "layout": 4.25,
    "layout_gap": 3.66,
    "image_similarity": 3.93,
    "class_agreement": 1.31,
    "objectness": 1.67,
    "size": 0.25,
    "example_size": 0.24,
    "size_error": -1.15,
    "detr_size_error": 1.55,
    "bias": -10.11,
}
"""The logistic regression on `compute_terms`. Stored banks depend on it."""
OTHER_CLASS_IOU = 0.45
_SYMMETRY_RANGE = 0.5, 0.75
"""The similarities to the image's mean token between which a template goes from unchanged to symmetric."""
_SCENE_COVERAGE = 2 / 3
_SCENE_AREA_RATIO = 2
"""A box that covers `_SCENE_COVERAGE` of the image, and this many times the examples' area, is not an object."""
_LOW_CONTRAST_SCENE_COVERAGE = 1 / 5
"""Applies instead to a template that resembles the image's mean token, which any large region then matches."""


def symmetrize_templates(templates: Templates, tokens: Tensor) -> Templates:
    """Make the layout invariant to flips and transposition, for templates that resemble the whole image.

    The asymmetry of a low-contrast example comes from its neighbours, and would displace every match.
    """
    low, high = _SYMMETRY_RANGE
    weights = ((_compute_image_similarity(templates, tokens) - low) / (high - low)).clamp(0, 1)
    symmetric = templates.descriptors.clone()
    symmetric[:, 1:3] = 0
    symmetric[:, 3:] = symmetric[:, 3:].mean(1, keepdim=True)
    descriptors = templates.descriptors.lerp(symmetric, weights[:, None, None])
    return Templates(descriptors, templates.shapes, templates.variances)


def compute_terms(
    tokens: Tensor, templates: Templates, appearance: Tensor, layout: Tensor, class_agreement: Tensor, cues: Tensor
) -> Tensor:
    """Return [Q, P, T], in the order of `TERM_WEIGHTS`. A gap is relative to the class's best candidate."""
    appearance_similarity = appearance @ templates.descriptors[:, 0].T
    layout_similarity = layout @ F.normalize(templates.descriptors[:, 1:].flatten(1)).T
    size, _, is_detr, objectness = cues[:, :4, None].unbind(1)
    size_error = ((size - templates.shapes[:, 0]) ** 2 / templates.variances[:, 0]).log1p()
    terms = {
        "appearance": appearance_similarity,
        "appearance_gap": appearance_similarity - appearance_similarity.amax(0),
        "layout": layout_similarity,
        "layout_gap": layout_similarity - layout_similarity.amax(0),
        "image_similarity": _compute_image_similarity(templates, tokens),
        "class_agreement": class_agreement,
        "objectness": objectness,
        "size": size,
        "example_size": templates.shapes[:, 0],
        "size_error": size_error,
        "detr_size_error": is_detr * size_error,
        "bias": torch.ones(1),
    }
    return torch.stack([terms[name].expand_as(size_error) for name in TERM_WEIGHTS], 2)


def find_scene_boxes(tokens: Tensor, templates: Templates, log_sizes: Tensor) -> Tensor:
    """Return [Q, P]: which candidates of `log_sizes` [Q] are the scene, which DETR proposes in unfamiliar images."""
    areas = (2 * log_sizes[:, None]).exp()
    example_areas = (2 * templates.shapes[:, 0]).exp()
    is_low_contrast = _compute_image_similarity(templates, tokens) > _SYMMETRY_RANGE[0]
    coverage = torch.where(is_low_contrast, _LOW_CONTRAST_SCENE_COVERAGE, _SCENE_COVERAGE)
    return (areas > coverage * tokens.shape[:2].numel()) & (areas > _SCENE_AREA_RATIO * example_areas)


def suppress_other_classes(boxes: Tensor, scores: Tensor) -> Tensor:
    """Zero the scores [Q, P] of each box that a higher-scoring box of another class overlaps by `OTHER_CLASS_IOU`."""
    best_scores, labels = scores.max(1)
    indices = best_scores.nonzero()[:, 0]
    indices = indices[apply_nms(boxes[indices], best_scores[indices], labels[indices], 1, OTHER_CLASS_IOU)]
    return torch.zeros_like(scores).index_copy(0, indices, scores[indices])


def _compute_image_similarity(templates: Templates, tokens: Tensor) -> Tensor:
    return templates.descriptors[:, 0] @ F.normalize(tokens.mean((0, 1)), dim=0)
