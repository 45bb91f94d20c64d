"""SAM 2 as a `Segmenter`."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
lazy import transformers
lazy from safetensors import SafetensorError
lazy from skimage.morphology import remove_small_holes, remove_small_objects

from petdino_core.errors import PetDinoError
from petdino_core.files import compute_file_digest
from petdino_core.hub import download_model
from petdino_core.labelling import Segmenter
from petdino_core.runtime import Runtime

_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
_FEATURE_STRIDES = (4, 8, 16)
_CACHED_ENCODING_COUNT = 4
"""Each takes 16 MB. Further boxes on a recent image, as in the studio, then need only the decoder."""
_PROMPT_BATCH_SIZE = 8
"""The decoder takes about 50 MB for each prompt."""
_MAX_SPECK_FRACTION = 0.02
_MAX_PINHOLE_FRACTION = 0.002
"""Separate parts and holes up to these fractions of a mask's area are noise."""


class Sam2Segmenter(Segmenter):
    """The network is loaded on first use, so that a run whose masks are all stored does not import transformers."""

    def __init__(self, source: str, runtime: Runtime, input_side: int | None = None) -> None:
        """`source` is a Hub id or a directory. `input_side` replaces the model's own, and is a multiple of 32."""
        self.source = source
        self.runtime = runtime
        self._directory = download_model(source)
        try:
            config = json.loads((self._directory / "config.json").read_bytes())
            if config["model_type"] not in ("sam2", "sam2_video"):
                raise ValueError(f"its model_type is {config['model_type']}")
            self.input_side = input_side or config["prompt_encoder_config"]["image_size"]
            weights_digest = compute_file_digest(self._directory / "model.safetensors")
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise self._describe_error(error) from error
        self.fingerprint = f"{weights_digest[:16]}-{self.input_side}"
        self._encode_cached = lru_cache(_CACHED_ENCODING_COUNT)(self._encode_pixels)

    def predict(self, image: Image.Image, boxes: Sequence[tuple[int, int, int, int]]) -> Iterator[np.ndarray]:
        normalized_boxes = torch.tensor(boxes) / torch.tensor(image.size * 2)
        outputs = self.decode_prompts(self.encode_image(image), normalized_boxes)
        for box, normalized_box, (logits, _) in zip(boxes, normalized_boxes, outputs, strict=True):
            # Only the box's part of the logits is upsampled, so the cost does not depend on the image's size.
            region = tuple((normalized_box * logits.shape[-1]).tolist())
            size = box[2] - box[0], box[3] - box[1]
            upsampled = Image.fromarray(logits[0].numpy()).resize(size, Image.Resampling.BILINEAR, region)
            yield _remove_noise(np.asarray(upsampled) > 0)

    def encode_image(self, image: Image.Image) -> list[Tensor]:
        resized = image.resize((self.input_side, self.input_side), Image.Resampling.BILINEAR)
        return self._encode_cached(resized.tobytes())

    def decode_prompts(self, embeddings: list[Tensor], prompts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each prompt's mask logits [M, S, S] and predicted IoUs [M], in float32 on the CPU.

        `prompts` are fractions of the image's size: boxes [N, 4], with one mask each, or points [N, 2], with three.
        """
        is_point = prompts.shape[1] == 2
        for batch in (prompts * self.input_side).to(self.runtime.device).split(_PROMPT_BATCH_SIZE):
            inputs = {"input_points": batch[None, :, None]} if is_point else {"input_boxes": batch[None]}
            with self.runtime.inference():
                output = self._model(image_embeddings=embeddings, multimask_output=is_point, **inputs)
            yield from zip(output.pred_masks[0].float().cpu(), output.iou_scores[0].float().cpu(), strict=True)

    def _encode_pixels(self, data: bytes) -> list[Tensor]:
        model = self._model
        pixels = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(1, self.input_side, self.input_side, 3)
        normalized = (pixels / 255 - torch.tensor(_PIXEL_MEAN)) / torch.tensor(_PIXEL_STD)
        with self.runtime.inference():
            return model.get_image_embeddings(normalized.permute(0, 3, 1, 2).to(self.runtime.device))

    @cached_property
    def _model(self) -> Any:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()  # A warning would list every weight of the unused video modules.
        try:
            config: Any = transformers.Sam2Config.from_pretrained(self._directory)
            config.prompt_encoder_config.image_size = self.input_side
            config.vision_config.backbone_feature_sizes = [[self.input_side // step] * 2 for step in _FEATURE_STRIDES]
            loaded: Any = transformers.Sam2Model.from_pretrained(
                self._directory, config=config, dtype=torch.float32, output_loading_info=True
            )
            model, loading_info = loaded
            if missing_keys := loading_info["missing_keys"]:
                raise ValueError(f"the weight {min(missing_keys)} is missing")
        except (OSError, RuntimeError, SafetensorError, ValueError) as error:
            raise self._describe_error(error) from error
        return model.to(self.runtime.device)

    def _describe_error(self, error: Exception) -> PetDinoError:
        reason = f"config.json has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        return PetDinoError(f"Cannot load {self.source} as SAM 2 ({reason}); give a model in transformers' format.")


def _remove_noise(pixels: np.ndarray) -> np.ndarray:
    area = pixels.sum()
    padded = np.pad(pixels, 1)  # The background in a corner of the box is not a hole.
    padded = remove_small_objects(padded, max_size=int(_MAX_SPECK_FRACTION * area))
    return remove_small_holes(padded, max_size=int(_MAX_PINHOLE_FRACTION * area))[1:-1, 1:-1]
