"""The frozen pretrained models, each loaded from a Hub id or a directory."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor

from petdino_agentdet.regions import crop_region
from petdino_core.errors import PetDinoError
from petdino_core.hub import download_file
from petdino_core.runtime import Runtime

_VISION_CLASS_NAMES = {"clip": "CLIPVisionModel", "blip-2": "Blip2VisionModel", "dinov2": "Dinov2Model"}


def resolve_source(source: str) -> str:
    """Make a local directory's path absolute, and leave a Hub id unchanged."""
    return str(Path(source).resolve()) if Path(source).is_dir() else source


def _locate_file(source: str, file_name: str) -> Path:
    if (path := Path(source) / file_name).is_file():
        return path
    if Path(source).exists() or source.startswith(("/", ".")) or source.count("/") != 1:
        raise PetDinoError(f"{source} is neither a Hub id nor a model directory with a {file_name}.")
    return download_file(source, file_name)


def _read_json(source: str, file_name: str) -> dict[str, Any]:
    return json.loads(_locate_file(source, file_name).read_bytes())


def load_tokenizer(source: str) -> Tokenizer:
    return Tokenizer.from_file(str(_locate_file(source, "tokenizer.json")))


def load_frozen_model(model_class: Any, source: str, role: str, runtime: Runtime, **options: Any) -> Any:
    """Load a transformers model, from the local cache if it is there. `role` describes it in error messages."""
    _locate_file(source, "config.json")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # A warning would list every weight of the unused towers.
    options |= {"dtype": runtime.dtype, "output_loading_info": True}
    cached = None
    try:
        with suppress(OSError):
            cached = model_class.from_pretrained(source, local_files_only=True, **options)
        model, loading_info = cached or model_class.from_pretrained(source, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise PetDinoError(f"{source} cannot be loaded as {role}: {str(error).splitlines()[0]}") from error
    if missing_keys := loading_info["missing_keys"]:
        raise PetDinoError(f"{source} cannot be loaded as {role}: the weight {min(missing_keys)} is missing.")
    return model.requires_grad_(False).to(runtime.device)


class _ImageModel:
    def __init__(self, model_class: Any, source: str, role: str, runtime: Runtime, **options: Any) -> None:
        self.model = load_frozen_model(model_class, source, role, runtime, **options)
        self._preprocessor_config = _read_json(source, "preprocessor_config.json")

    def _preprocess_images(self, images: Sequence[Image.Image], size: int) -> Tensor:
        pixels = torch.stack([to_tensor(image.resize((size, size), Image.Resampling.BICUBIC)) for image in images])
        pixels = normalize(pixels, self._preprocessor_config["image_mean"], self._preprocessor_config["image_std"])
        return pixels.to(self.model.device, self.model.dtype)


class VisionEncoder(_ImageModel):
    """A vision transformer: DINOv2, or the image tower of CLIP or of BLIP-2, which is EVA-CLIP."""

    def __init__(self, source: str, input_size: int, runtime: Runtime) -> None:
        model_type = _read_json(source, "config.json").get("model_type")
        if model_type not in _VISION_CLASS_NAMES:
            supported_types = ", ".join(_VISION_CLASS_NAMES)
            raise PetDinoError(f"{source} is a {model_type} model; a vision encoder must be one of {supported_types}.")
        model_class = getattr(transformers, _VISION_CLASS_NAMES[model_type])
        key_mapping = {r"^vision_model\.": ""} if model_type == "blip-2" else None
        super().__init__(model_class, source, "a vision encoder", runtime, key_mapping=key_mapping)
        self.source = source
        self.input_size = input_size
        self.width = self.model.config.hidden_size
        self._forward_options = {} if model_type == "dinov2" else {"interpolate_pos_encoding": True}

    def __call__(self, image: Image.Image) -> Tensor:
        """Return the patch features [D, G, G] of `image`, resized to a square."""
        grid_size = self.input_size // self.model.config.patch_size
        pixels = self._preprocess_images([image], self.input_size)
        tokens = self.model(pixels, **self._forward_options).last_hidden_state
        return tokens[0, -grid_size * grid_size :].T.unflatten(1, (grid_size, grid_size)).float().cpu()


class Clip(_ImageModel):
    """L2-normalized embeddings of phrases and of image regions."""

    def __init__(self, source: str, runtime: Runtime) -> None:
        super().__init__(transformers.CLIPModel, source, "CLIP", runtime)
        self._tokenizer = load_tokenizer(source)
        self._tokenizer.enable_truncation(self.model.config.text_config.max_position_embeddings)
        self._phrase_cache: dict[str, Tensor] = {}

    def embed_phrases(self, phrases: Sequence[str]) -> Tensor:
        for phrase in set(phrases) - set(self._phrase_cache):
            token_ids = torch.tensor([self._tokenizer.encode(phrase).ids], device=self.model.device)
            self._phrase_cache[phrase] = self.model.get_text_features(token_ids).pooler_output[0].float().cpu()
        return F.normalize(torch.stack([self._phrase_cache[phrase] for phrase in phrases]))

    def embed_regions(self, image: Image.Image, boxes: Tensor) -> Tensor:
        crops = [crop_region(image, box) for box in boxes]
        pixels = self._preprocess_images(crops, self.model.config.vision_config.image_size)
        return F.normalize(self.model.get_image_features(pixels).pooler_output.float().cpu())
