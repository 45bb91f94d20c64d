"""Computes a box's descriptor from the tokens in and around it, and finds the boxes that match a template.

A descriptor is the response to five separable filters scaled to the box: a centred Gaussian for the appearance, and
its first and second derivatives along each axis for the layout. Boxes are cx, cy, w, h in tokens.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_core.backends import apply_linear
from petdino_core.structures import apply_nms, convert_to_xyxy

TOKEN_WIDTH = 384
FILTER_COUNT = 5
PACKED_WIDTH = FILTER_COUNT * TOKEN_WIDTH + 4
_ORDER_X, _ORDER_Y = [0, 1, 0, 2, 0], [0, 0, 1, 0, 2]
_FILTER_WEIGHTS = torch.tensor([0.6, 0.7, 0.7, 1, 1])
_MIN_DEVIATIONS = torch.tensor([0.3, 0.2])
"""The standard deviations of log size and log aspect that are assumed when the examples do not vary."""
_SIZE_PENALTY = 0.025
_MAX_SEARCHED_CLASSES = 16


@dataclass(frozen=True)
class Templates:
    descriptors: Tensor
    """[P, 5, 384] scaled so that the first has unit length."""
    shapes: Tensor
    """[P, 2] the examples' mean log size and log aspect."""
    variances: Tensor

    @classmethod
    def unpack(cls, vectors: Tensor) -> Templates:
        """`vectors` are means of rows from `pack_templates`."""
        descriptors, shapes, squares = vectors.split([FILTER_COUNT * TOKEN_WIDTH, 2, 2], 1)
        variances = (squares - shapes**2).clamp(min=0) + _MIN_DEVIATIONS**2
        return cls(_normalize_descriptors(descriptors.unflatten(1, (FILTER_COUNT, TOKEN_WIDTH))), shapes, variances)

    def __getitem__(self, rows: Tensor) -> Templates:
        return Templates(self.descriptors[rows], self.shapes[rows], self.variances[rows])


def pack_templates(tokens: Tensor, boxes: Tensor) -> Tensor:
    """Return a row for each box. It includes the squared shape, so that a mean of rows also gives the variance."""
    shapes = compute_shapes(boxes)
    return torch.cat([compute_descriptors(tokens, boxes).flatten(1), shapes, shapes**2], 1)


def compute_shapes(boxes: Tensor) -> Tensor:
    """Return [N, 2]: log size and log aspect."""
    width, height = boxes[:, 2:].clamp(min=0.05).log().unbind(1)
    return torch.stack([(width + height) / 2, width - height], 1)


def compute_descriptors(tokens: Tensor, boxes: Tensor) -> Tensor:
    """Return [N, 5, 384]: the response of tokens [H, W, 384] to each box's filters."""
    x_filters = _make_filters(boxes[:, 0], boxes[:, 2], tokens.shape[1])[:, _ORDER_X, None]
    y_filters = _make_filters(boxes[:, 1], boxes[:, 3], tokens.shape[0])[:, _ORDER_Y, :, None]
    return _normalize_descriptors(apply_linear((y_filters * x_filters).flatten(2), tokens.flatten(0, 1).T))


def match_templates(tokens: Tensor, templates: Templates) -> Tensor:
    """Return [N, 4]: the boxes at the local maxima of each template's response."""
    if len(templates.descriptors) > _MAX_SEARCHED_CLASSES:
        similarity = tokens.flatten(0, 1) @ templates.descriptors[:, 0].T
        templates = templates[similarity.topk(3, 0).values.mean(0).topk(_MAX_SEARCHED_CLASSES).indices]
    maps = torch.einsum("pkd,hwd->pkhw", templates.descriptors * _FILTER_WEIGHTS[:, None], tokens)
    boxes, template_indices = _find_peaks(maps, templates)
    for step in (0.3, 0.15):
        boxes = _refine_boxes(boxes, maps[template_indices], templates[template_indices], step)
    return boxes


def _find_peaks(maps: Tensor, templates: Templates) -> tuple[Tensor, Tensor]:
    """Correlate each template with its maps [P, 5, H, W] at three sizes. Return boxes and their template indices."""
    height, width = maps.shape[2:]
    deviations = torch.tensor([-1.0, 0.0, 1.0])
    sizes = templates.shapes[:, :1] + deviations * templates.variances[:, :1].sqrt()
    aspects = templates.shapes[:, 1:]
    widths, heights = (sizes + aspects / 2).exp(), (sizes - aspects / 2).exp()  # [P, 3]
    x_filters = _make_filters(torch.arange(width) + 0.5, widths[..., None], width)
    y_filters = _make_filters(torch.arange(height) + 0.5, heights[..., None], height)
    responses = (
        _compute_responses(maps[:, None], x_filters, y_filters) - _SIZE_PENALTY * deviations[:, None, None] ** 2
    )  # [P, 3, H, W]
    is_peak = (responses == F.max_pool2d(responses, 3, 1, 1)) & (responses >= 0.6 * responses.amax((0, 1)))
    template_indices, scales, rows, columns = is_peak.nonzero().T
    boxes = torch.stack(
        [columns + 0.5, rows + 0.5, widths[template_indices, scales], heights[template_indices, scales]], 1
    )
    best = apply_nms(
        convert_to_xyxy(boxes), responses[is_peak], template_indices, same_class_iou=0.6, other_class_iou=0.6
    )
    # Strong peaks are kept beyond the limit, so that a crowd is counted in full.
    best = best[(torch.arange(len(best)) < 140 + 10 * len(maps)) | (responses[is_peak][best] >= 0.8 * responses.max())]
    return boxes[best], template_indices[best]


def _refine_boxes(boxes: Tensor, maps: Tensor, templates: Templates, step: float) -> Tensor:
    """Try 25 spans around each box along each axis, and take the mean of the 625 boxes, weighted by response."""
    shifts, log_scales = (step * torch.cartesian_prod(*[torch.linspace(-1, 1, 5)] * 2)).T
    xs, ys = (boxes[:, :2, None] + shifts * boxes[:, 2:, None] / 2).unbind(1)
    log_widths, log_heights = (boxes[:, 2:, None].log() + log_scales).unbind(1)
    responses = _compute_responses(
        maps, _make_filters(xs, log_widths.exp(), maps.shape[3]), _make_filters(ys, log_heights.exp(), maps.shape[2])
    )
    shapes = (log_widths[:, None] + log_heights[..., None]) / 2, log_widths[:, None] - log_heights[..., None]
    for shape, mean, variance in zip(shapes, templates.shapes.T, templates.variances.T, strict=True):
        responses -= _SIZE_PENALTY * (shape - mean[:, None, None]) ** 2 / variance[:, None, None]
    weights = (100 * responses).flatten(1).softmax(1).view_as(responses)
    x_weights, y_weights = weights.sum(1), weights.sum(2)
    means = torch.stack([x_weights * xs, y_weights * ys, x_weights * log_widths, y_weights * log_heights], 1).sum(2)
    return torch.cat([means[:, :2], means[:, 2:].exp()], 1)


def _compute_responses(maps: Tensor, x_filters: Tensor, y_filters: Tensor) -> Tensor:
    """Return [..., Y, X]: the response to maps [..., 5, H, W] of filters [..., X, 3, W] and [..., Y, 3, H]."""
    return (
        y_filters.transpose(-2, -3)[..., _ORDER_Y, :, :] @ maps @ x_filters.movedim(-3, -1)[..., _ORDER_X, :, :]
    ).sum(-3)


def _make_filters(centres: Tensor, lengths: Tensor, cell_count: int) -> Tensor:
    """Return [..., 3, cell_count]: a Gaussian and two derivatives, which sum to zero even if truncated."""
    sigmas = ((0.2 * lengths) ** 2 + 0.35**2).sqrt()
    offsets = (torch.arange(cell_count) + 0.5 - centres[..., None]) / sigmas[..., None]
    scaled = offsets / 1.2
    window = _compute_gaussian(scaled)
    derivatives = [window * (term - (window * term).sum(-1, keepdim=True)) for term in (scaled, -(scaled**2))]
    return torch.stack([_compute_gaussian(offsets), *derivatives], -2)


def _compute_gaussian(offsets: Tensor) -> Tensor:
    # Without the floor, products of the tails are denormal numbers, which are many times slower.
    return (-(offsets**2) / 2).clamp(min=-25).softmax(-1)


def _normalize_descriptors(descriptors: Tensor) -> Tensor:
    return descriptors / descriptors[:, :1].norm(dim=2, keepdim=True).clamp(min=1e-6)
