"""The lite detector: DETR's boxes and template matches, scored on DINOv2's tokens."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from petdino_core import Bank, Example
from petdino_core.backends import apply_linear
from petdino_core.detector import Candidates, Promptable
from petdino_core.errors import UsageError
from petdino_core.hub import download_file
from petdino_core.inference import PromptKind
from petdino_core.runtime import Runtime
from petdino_core.structures import (
    compute_area,
    compute_intersection,
    compute_iou,
    convert_to_cxcywh,
    convert_to_xyxy,
)
from petdino_lite.direct_scoring import (
    TERM_WEIGHTS,
    compute_terms,
    find_scene_boxes,
    suppress_other_classes,
    symmetrize_templates,
)
from petdino_lite.networks import Detr, Dinov2
from petdino_lite.template_matching import (
    FILTER_COUNT,
    PACKED_WIDTH,
    TOKEN_WIDTH,
    Templates,
    compute_descriptors,
    compute_shapes,
    match_templates,
    pack_templates,
)

DINOV2 = "facebook/dinov2-small"
DETR = "facebook/detr-resnet-50"
METHOD_VERSION = 2
"""Enters the fingerprint. Increment it when the meaning of a prompt changes, so that older banks are rejected."""

_GPU_BATCH_SIZE = 8
_CUE_COUNT = 7
_FEATURE_SIZES = [TOKEN_WIDTH, (FILTER_COUNT - 1) * TOKEN_WIDTH, Detr.class_count, _CUE_COUNT]
"""A candidate's appearance, its layout, DETR's class probabilities, and its cues."""
_PROMPT_SIZES = [PACKED_WIDTH, Detr.class_count, sum(_FEATURE_SIZES)]
_DIRECT_INDEX = PACKED_WIDTH
"""A prompt is 1 at this index if `direct_scoring` applies. It is DETR's unused class 0, so otherwise under 1e-6."""
_DIRECT_WEIGHTS = torch.tensor(list(TERM_WEIGHTS.values()))
_PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406])
_PIXEL_STD = torch.tensor([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class ScoreCoefficients:
    """The constants of `Lite.score`. Stored banks depend on them, so a change needs a new `METHOD_VERSION`.

    A logit is a log-softmax over the classes and the background, plus terms that rate the box.
    """

    appearance: float = 13
    """In the softmax: the weight of the cosine similarity to the template's centre."""
    layout: float = 2
    """In the softmax: the weight of the cosine similarity to the template's derivatives."""
    detr_class: float = 5
    """In the softmax: the weight of the agreement between DETR's classes for the candidate and for the examples."""
    background_logit: float = 4
    box_layout: float = 5.8
    """Outside the softmax, like `box_detr_class` and `box_fitted`: a second weight of the same term."""
    box_detr_class: float = 2
    box_fitted: float = 0.5
    size_penalty: float = 0.8
    """The weight of log(1 + z²), where z is the candidate's standardized log size."""
    detr_size_discount: float = 0.4
    """Subtracted from `size_penalty` for DETR's boxes, whose size does not come from the template."""
    diversity_offset: float = 8
    diversity_slope: float = 10
    """DETR's classes are gated by offset - slope * the norm of the mean appearance, which diverse examples lower."""
    min_detr_norm: float = 0.3
    """The examples' class probabilities are divided by their norm, or by this if it is larger."""
    cue_weights: tuple[float, ...] = (0.48, 0.0, 1.3, 1.4, 0.9, 2.5, -6.0)
    """Of log size, log aspect, being DETR's box, objectness, its 8th power, contrast with the surround, and 1."""
    fit_gains: tuple[float, ...] = (1, 1, 0.3, 0.3)
    """Scales the fitted weights of each of `_FEATURE_SIZES`, so that few examples change the last two less."""


_COEFFICIENTS = ScoreCoefficients()
_CUE_WEIGHTS = torch.tensor(_COEFFICIENTS.cue_weights)
_FIT_GAINS = torch.tensor(_COEFFICIENTS.fit_gains).repeat_interleave(torch.tensor(_FEATURE_SIZES))


@dataclass(frozen=True, eq=False)
class ResizedImage:
    """The inputs [H, W, 3] of the two networks, in uint8."""

    dinov2_pixels: Tensor
    detr_pixels: Tensor
    original_size_wh: tuple[int, int]


class Encoding:
    """The two networks' outputs for one image, on the CPU."""

    def __init__(self, size_wh: tuple[int, int], tokens: Tensor, boxes: Tensor, probabilities: Tensor) -> None:
        self.tokens = F.normalize(tokens, dim=2)
        self.grid = torch.tensor([tokens.shape[1], tokens.shape[0]] * 2, dtype=torch.float32)
        self.pixels_per_token = torch.tensor(size_wh * 2) / self.grid
        is_object = probabilities.sum(1) > 0.02
        self.proposals = boxes[is_object] * self.grid, probabilities[is_object]
        """DETR's boxes, as cx, cy, w, h in tokens, and their class probabilities."""

    def classify_boxes(self, boxes: Tensor) -> Tensor:
        """Return [N, 91]: the class probabilities of the DETR proposals that overlap each box, or zeros."""
        proposed, probabilities = self.proposals
        matches = (compute_iou(convert_to_xyxy(boxes)[:, None], convert_to_xyxy(proposed)) > 0.5).float()
        return matches @ probabilities / (matches @ probabilities.sum(1, keepdim=True)).clamp(min=1)


class DirectCandidates:
    """One image's candidates for prompts that `direct_scoring` applies to. Boxes are x1, y1, x2, y2 in tokens."""

    def __init__(self, encoded: Encoding, prompts: Tensor) -> None:
        templates = symmetrize_templates(Templates.unpack(prompts[:, :PACKED_WIDTH]), encoded.tokens)
        self.boxes, self.features = _find_candidates(encoded, templates)
        appearance, layout, probabilities, cues = self.features.split(_FEATURE_SIZES, 1)
        class_agreement = probabilities @ _get_class_templates(prompts).T
        self.terms = compute_terms(encoded.tokens, templates, appearance, layout, class_agreement, cues)
        self._is_scene = find_scene_boxes(encoded.tokens, templates, cues[:, 0])
        # What `Lite.score` gives each prompt alone. It is the higher logit for near copies and for DETR's own classes.
        class_logits, box_logits = _compute_logits(self.features, prompts)
        self._min_logits = F.logsigmoid(class_logits - _COEFFICIENTS.background_logit) + box_logits
        self._labels = (class_logits + box_logits).masked_fill(self._is_scene, -torch.inf).argmax(1)

    def compute_scores(self, term_weights: Tensor) -> Tensor:
        """Return [Q, P], with each distinct box's best score under the class that `Lite.score` ranks first."""
        scores = (self.terms @ term_weights).maximum(self._min_logits).sigmoid().masked_fill(self._is_scene, 0)
        scores = scores.amax(1, keepdim=True) * F.one_hot(self._labels, scores.shape[1])
        return suppress_other_classes(self.boxes, _suppress_duplicates(self.boxes, scores))


class Lite(Promptable):
    """A prompt is a template, the examples' DETR class probabilities, and a weight for each candidate feature.

    The weights are zero until a bank is fitted.
    """

    name = "lite"
    prompt_kinds = frozenset({"visual"})
    threshold = 0.15
    encoding_bytes = 7_000_000

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.max_batch_size = _GPU_BATCH_SIZE if runtime.device.type == "cuda" else 1
        self.dinov2 = load_dinov2(runtime)
        self.detr = Detr(download_file(DETR, "model.safetensors"), runtime)
        # Any further training would change the last layers, and hashing all 250 MB would slow start-up.
        last_layers = torch.cat(
            [*self.dinov2.get_parameters("layernorm"), self.detr.get_parameters("class_labels_classifier")[1]]
        )
        self.fingerprint = sha256(bytes([METHOD_VERSION]) + last_layers.cpu().numpy().tobytes()).hexdigest()

    def get_scoring_variant(self, prompts: Tensor) -> str:
        return "direct" if _is_direct(prompts) else ""

    def get_batch_key(self, size_wh: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the input sizes of DINOv2 and of DETR."""
        return _compute_dinov2_size(size_wh), _compute_input_size(size_wh, 500, Detr.stride)

    def preprocess_image(self, image: Image.Image) -> ResizedImage:
        dinov2_size, detr_size = self.get_batch_key(image.size)
        return ResizedImage(_resize_image(image, dinov2_size), _resize_image(image, detr_size), image.size)

    def encode(self, image: Image.Image) -> Encoding:
        return self.encode_batch([self.preprocess_image(image)], self.prompt_kinds)[0]

    def encode_batch(self, inputs: Sequence[ResizedImage], prompt_kinds: Set[PromptKind]) -> list[Encoding]:
        tokens = self.dinov2(_normalize_pixels([image.dinov2_pixels for image in inputs], self.runtime))
        boxes, probabilities = self.detr(_normalize_pixels([image.detr_pixels for image in inputs], self.runtime))
        sizes = [image.original_size_wh for image in inputs]
        return list(map(Encoding, sizes, tokens.cpu(), boxes.cpu(), probabilities.cpu(), strict=True))

    def embed(self, encoded: Encoding, boxes_by_class: Sequence[Tensor]) -> Tensor:
        groups = [convert_to_cxcywh(boxes / encoded.pixels_per_token) for boxes in boxes_by_class]
        rows = [
            torch.cat([pack_templates(encoded.tokens, boxes), encoded.classify_boxes(boxes)], 1).mean(0)
            for boxes in groups
        ]
        return F.pad(torch.stack(rows), (0, sum(_FEATURE_SIZES)))

    def predict(self, encoded: Encoding, prompts: Sequence[str] | Tensor) -> Iterator[Candidates]:
        if not isinstance(prompts, Tensor):
            raise UsageError("The model lite reads no names; give example boxes or a bank.")
        if not len(prompts):
            return
        if _is_direct(prompts):
            direct = DirectCandidates(encoded, prompts)
            boxes, features = direct.boxes, direct.features
            scores = direct.compute_scores(_DIRECT_WEIGHTS)
        else:
            boxes, features = _find_candidates(encoded, Templates.unpack(prompts[:, :PACKED_WIDTH]))
            scores = _suppress_duplicates(boxes, self.score(features, prompts).sigmoid())
        yield Candidates(boxes * encoded.pixels_per_token, scores, torch.arange(len(prompts)), features)

    def make_bank(
        self,
        examples: Iterable[Example],
        class_names: Sequence[str] = (),
        *,
        base: Bank | None = None,
        fit: bool = False,
        **options: Any,
    ) -> Bank:
        """A bank that is not fitted is scored directly, unless it extends a `base` that is not."""
        bank = super().make_bank(examples, class_names, base=base and _set_direct(base, False), fit=fit, **options)
        return _set_direct(bank, _is_too_small_to_fit(bank) if fit else base is None or _is_direct(base.prompts))

    def extract_prompts(self, *arguments: Any, base: Bank | None = None, fit: bool = True, **options: Any) -> Bank:
        """A bank with too few examples to fit is scored directly."""
        bank = super().extract_prompts(*arguments, base=base and _set_direct(base, False), fit=fit, **options)
        return _set_direct(bank, fit and _is_too_small_to_fit(bank))

    def score(self, features: Tensor, prompts: Tensor) -> Tensor:
        class_logits, box_logits = _compute_logits(features, prompts)
        return F.pad(class_logits, (0, 1), value=_COEFFICIENTS.background_logit).log_softmax(1)[:, :-1] + box_logits


def load(source: Path | None, runtime: Runtime) -> Lite:
    return Lite(runtime)


def load_dinov2(runtime: Runtime) -> Dinov2:
    return Dinov2(download_file(DINOV2, "model.safetensors"), runtime)


def compute_tokens(dinov2: Dinov2, image: Image.Image) -> Tensor:
    """Return the `Encoding.tokens` of an image, without running DETR."""
    pixels = _normalize_pixels([_resize_image(image, _compute_dinov2_size(image.size))], dinov2.runtime)
    return F.normalize(dinov2(pixels)[0].cpu(), dim=2)


def _normalize_pixels(images: Sequence[Tensor], runtime: Runtime) -> Tensor:
    """Convert uint8 images [H, W, 3] to a batch [B, 3, H, W] on the device."""
    pixels = torch.stack(list(images)).to(runtime.device) / 255
    return ((pixels - _PIXEL_MEAN.to(runtime.device)) / _PIXEL_STD.to(runtime.device)).permute(0, 3, 1, 2)


def _compute_logits(features: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """Return two tensors [Q, P]: the terms of `Lite.score` inside its softmax, and those outside it."""
    packed, _, fitted_weights = prompts.split(_PROMPT_SIZES, 1)
    appearance, layout, probabilities, cues = features.split(_FEATURE_SIZES, 1)
    templates = Templates.unpack(packed.detach())
    appearance_similarity = apply_linear(appearance, templates.descriptors[:, 0])
    layout_similarity = apply_linear(layout, F.normalize(templates.descriptors[:, 1:].flatten(1)))
    appearance_norm = packed[:, :TOKEN_WIDTH].norm(dim=1, keepdim=True)
    diversity = (_COEFFICIENTS.diversity_offset - _COEFFICIENTS.diversity_slope * appearance_norm).clamp(0, 1)
    class_template = diversity * _get_class_templates(prompts)
    class_agreement = apply_linear(probabilities, class_template.detach())
    size_error = ((cues[:, :1] - templates.shapes[:, 0]) ** 2 / templates.variances[:, 0]).log1p()
    size_penalty = _COEFFICIENTS.size_penalty - _COEFFICIENTS.detr_size_discount * cues[:, 2:3]
    fitted = apply_linear(features, fitted_weights * _FIT_GAINS)
    class_logits = (
        _COEFFICIENTS.appearance * appearance_similarity
        + _COEFFICIENTS.layout * layout_similarity
        + _COEFFICIENTS.detr_class * class_agreement
        + fitted
    )
    box_logits = (
        (_COEFFICIENTS.box_layout * layout_similarity - size_penalty * size_error)
        + (cues @ _CUE_WEIGHTS)[:, None]
        + _COEFFICIENTS.box_detr_class * class_agreement
        + _COEFFICIENTS.box_fitted * fitted
    )
    return class_logits, box_logits


def _is_direct(prompts: Tensor) -> bool:
    return bool((prompts[:, _DIRECT_INDEX] > 0.999).all())


def _set_direct(bank: Bank, is_direct: bool) -> Bank:
    vectors = bank.vectors.clone()
    vectors[:, _DIRECT_INDEX] = is_direct
    return replace(bank, vectors=vectors)


def _is_too_small_to_fit(bank: Bank) -> bool:
    return not bank.thresholds and bank.fitted is None and bool(bank.count_examples().max() <= 2)


def _get_class_templates(prompts: Tensor) -> Tensor:
    """Return [P, 91]: the examples' normalized class probabilities, without the value at `_DIRECT_INDEX`."""
    probabilities = prompts.split(_PROMPT_SIZES, 1)[1]
    return F.normalize(F.pad(probabilities[:, 1:], (1, 0)), eps=_COEFFICIENTS.min_detr_norm)


def _find_candidates(encoded: Encoding, templates: Templates) -> tuple[Tensor, Tensor]:
    """Return DETR's boxes and the templates' matches, as x1, y1, x2, y2 in tokens, and their features."""
    proposed, probabilities = encoded.proposals
    peaks = match_templates(encoded.tokens, templates)
    boxes = convert_to_xyxy(torch.cat([proposed, peaks])).clamp(min=0).minimum(encoded.grid)
    return boxes, _compute_features(
        encoded.tokens, convert_to_cxcywh(boxes), F.pad(probabilities, (0, 0, 0, len(peaks)))
    )


def _compute_features(tokens: Tensor, boxes: Tensor, probabilities: Tensor) -> Tensor:
    descriptors = compute_descriptors(tokens, boxes)
    objectness = probabilities.sum(1)
    contrast = (descriptors[:, :1] * descriptors[:, 3:]).sum(2).amin(1)
    cues = torch.stack([objectness.sign(), objectness, objectness**8, contrast, torch.ones(len(boxes))], 1)
    return torch.cat(
        [descriptors[:, 0], F.normalize(descriptors[:, 1:].flatten(1)), probabilities, compute_shapes(boxes), cues], 1
    )


def _suppress_duplicates(boxes: Tensor, scores: Tensor) -> Tensor:
    """Apply greedy non-maximum suppression to every class at once, by zeroing scores [Q, P].

    It also suppresses a part of a higher-scoring box, and a box that encloses three higher-scoring ones.
    """
    ious = compute_iou(boxes[:, None], boxes).fill_diagonal_(0)
    is_inside = (compute_intersection(boxes[:, None], boxes) > 0.85 * compute_area(boxes)[:, None]).numpy()
    is_duplicate = (ious > 0.45).numpy() | ((is_inside | is_inside.T) & (ious > 0.25).numpy())
    classes = np.arange(scores.shape[1])
    is_kept = np.ones(scores.T.shape, bool)
    enclosed_counts = np.zeros(scores.T.shape, np.int16)
    for rows in scores.argsort(dim=0, descending=True).numpy():
        is_kept[classes, rows] &= enclosed_counts[classes, rows] < 3
        is_active = is_kept[classes, rows, None]
        is_kept &= ~(is_duplicate[rows] & is_active)
        enclosed_counts += is_inside[rows] & is_active
    return scores * torch.from_numpy(is_kept.T)


def _compute_dinov2_size(size_wh: tuple[int, int]) -> tuple[int, int]:
    return _compute_input_size(size_wh, 1600, Dinov2.patch_size)


def _compute_input_size(size_wh: tuple[int, int], cell_count: int, cell_size: int) -> tuple[int, int]:
    """Return the size of about `cell_count` squares of `cell_size` pixels that preserves the aspect ratio."""
    scale = (cell_count / size_wh[0] / size_wh[1]) ** 0.5
    width, height = (cell_size * min(cell_count, max(1, round(scale * length))) for length in size_wh)
    return width, height


def _resize_image(image: Image.Image, size_wh: tuple[int, int]) -> Tensor:
    return torch.from_numpy(np.array(image.resize(size_wh, Image.Resampling.BICUBIC, reducing_gap=3)))
