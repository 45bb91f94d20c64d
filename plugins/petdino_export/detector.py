"""An export as a detector, so that `--model DIR` runs it through the same pipeline as any model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from petdino_core import PetDinoError, Promptable
from petdino_core.checkpoints import read_tokenizer
from petdino_core.detector import Candidates
from petdino_core.model import PromptEmbeddings, compute_resized_size, compute_similarity
from petdino_core.pet_dino import PetDino
from petdino_core.runtime import Runtime
from petdino_core.tokenization import CaptionTokenizer
from petdino_export.export_config import ExportConfig
from petdino_export.openvino_runtime import GraphRunner

logger = logging.getLogger(__name__)

_WORD_CACHE_SIZE = 256


def load(source: Path | None, runtime: Runtime) -> ExportedDetector:
    if source is None:
        raise PetDinoError("onnx is a format without weights; give the --out of petdino export as --model.")
    if runtime.device.type != "cpu":
        logger.warning("An export runs on the CPU, not on %s; for that device, give the source model.", runtime.device)
    return ExportedDetector(source, replace(runtime, device=torch.device("cpu"), precision="fp32"))


@dataclass(eq=False)
class Encoding:
    size_wh: tuple[int, int]
    tokens: Tensor
    level_shapes: Tensor
    memory: Tensor | None = None
    """Computed on first use."""


class ExportedDetector(Promptable):
    threshold = PetDino.threshold

    def __init__(self, directory: Path, runtime: Runtime) -> None:
        self.config = ExportConfig.load(directory)
        self.name = str(directory)
        self.runtime = runtime
        self.fingerprint = self.config.fingerprint
        self.configuration = self.config.model_dump_json()
        self.prompt_kinds = frozenset(self.config.prompt_kinds)
        self.encoding_bytes = self.config.network.encoding_bytes
        self._run_graph = GraphRunner(directory).run_graph
        self._tokenizer_file = directory.absolute() / "tokenizer.json"
        self._word_cache: dict[bytes, Tensor] = {}

    def encode(self, image: Image.Image) -> Encoding:
        size_wh = compute_resized_size(image.size, self.config.network.short_side, self.config.network.long_side)
        pixels = torch.from_numpy(np.array(image.resize(size_wh, Image.Resampling.BILINEAR)))
        tokens, level_shapes = self._run_graph("backbone", pixels=pixels)
        return Encoding(image.size, tokens, level_shapes)

    def embed(self, encoded: Encoding, boxes_by_class: Sequence[Tensor]) -> Tensor:
        self.require_promptable()
        if not boxes_by_class:
            return torch.zeros(0, self.config.network.width)
        box_counts = torch.tensor([len(boxes) for boxes in boxes_by_class])
        (prompts,) = self._run_graph(
            "prompt_encoder",
            tokens=encoded.tokens,
            memory=self._get_memory(encoded),
            level_shapes=encoded.level_shapes,
            example_boxes=torch.cat(list(boxes_by_class)).float() / torch.tensor(encoded.size_wh * 2),
            example_labels=torch.repeat_interleave(box_counts),
        )
        return prompts

    def predict(self, encoded: Encoding, prompts: Sequence[str] | Tensor) -> Iterator[Candidates]:
        scale = torch.tensor(encoded.size_wh * 2)
        if not isinstance(prompts, Tensor):
            for labels, caption in self.make_captions(prompts):
                inputs = {"tokens": encoded.tokens, "words": self._encode_caption(caption), "caption": caption}
                boxes, scores = self._run_graph("text_decoder", level_shapes=encoded.level_shapes, **inputs)
                yield Candidates(boxes * scale, scores, labels)
        elif len(prompts):
            self.require_promptable()
            inputs = {"memory": self._get_memory(encoded), "prompts": prompts}
            boxes, scores, features = self._run_graph("decoder", level_shapes=encoded.level_shapes, **inputs)
            yield Candidates(boxes * scale, scores, torch.arange(len(prompts)), features)

    def score(self, features: Tensor, prompts: Tensor) -> Tensor:
        return compute_similarity(features[None], PromptEmbeddings(prompts[None]))[0] + self.config.logit_bias

    def make_captions(self, phrases: Sequence[str]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each pass that `phrases` need, yield the indices of its phrases and the graphs' input `caption`."""
        tokenized = [self._tokenizer.tokenize_phrase(phrase) for phrase in phrases]
        for indices in self._tokenizer.pack_phrases(tokenized):
            columns = self._tokenizer.make_captions([tokenized[indices.start : indices.stop]], self.runtime.device)
            yield torch.tensor(indices), torch.cat(columns).T

    def _get_memory(self, encoded: Encoding) -> Tensor:
        if encoded.memory is None:
            encoded.memory = self._run_graph("enhancer", tokens=encoded.tokens, level_shapes=encoded.level_shapes)[0]
        return encoded.memory

    def _encode_caption(self, caption: Tensor) -> Tensor:
        key = caption.numpy().tobytes()
        if key not in self._word_cache:
            if len(self._word_cache) >= _WORD_CACHE_SIZE:
                self._word_cache.clear()
            self._word_cache[key] = self._run_graph("text_encoder", caption=caption)[0]
        return self._word_cache[key]

    @cached_property
    def _tokenizer(self) -> CaptionTokenizer:
        return CaptionTokenizer(read_tokenizer(self._tokenizer_file))
