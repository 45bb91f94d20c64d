"""The PET-DINO network as a detector. It owns resizing and its inverse, tokenization, and cached encodings."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from petdino_core.backends.cpu_int8 import quantize_network
from petdino_core.backends.cuda_transfer import upload_resized_image
from petdino_core.backends.substitution import cache_geometry, can_compile, compile_layers, optimize_network
from petdino_core.checkpoints import sources
from petdino_core.checkpoints.checkpoint import Checkpoint, read_tokenizer
from petdino_core.detector import Candidates, Promptable
from petdino_core.errors import PetDinoError
from petdino_core.inference.interface import CandidateBatch, PromptInput, PromptKind
from petdino_core.model.config import compute_resized_size
from petdino_core.model.grid import Grid
from petdino_core.model.heads import PromptEmbeddings, compute_similarity
from petdino_core.model.layers import Float32Linear, Linear
from petdino_core.model.text import Captions
from petdino_core.model.visual_prompts import pad_examples
from petdino_core.runtime import Runtime
from petdino_core.structures.boxes import denormalize_boxes, normalize_boxes
from petdino_core.tokenization import CaptionTokenizer, TokenizedPhrase

logger = logging.getLogger(__name__)

_CAPTION_CACHE_SIZE = 256
_GPU_BATCH_SIZE = 8
_MIN_COMPILED_JOB_SIZE = 20_000
"""The images that repay compiling: it is expected to take a minute, and to save 3 ms on each."""


def load(source: Path | None, runtime: Runtime) -> PetDino:
    if source is None:
        raise PetDinoError("pet-dino is a network without weights; give swin-t, a file or a directory as --model.")
    return PetDino(sources.read_checkpoint(source), runtime)


def load_published(source: Path | None, runtime: Runtime) -> PetDino:
    return load(sources.locate(sources.PUBLISHED), runtime)


@dataclass(frozen=True, eq=False)
class ResizedImage:
    pixels: Tensor
    """[height, width, 3] uint8"""
    original_size_wh: tuple[int, int]


@dataclass(eq=False)
class Encoding:
    size_wh: tuple[int, int]
    tokens: Tensor
    """[N, D] the input of the enhancer."""
    grid: Grid
    memory: Tensor | None = None
    """[N, D] the output of the enhancer on the visual route, computed on first use."""


class PetDino(Promptable):
    threshold = 0.3

    def __init__(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        config = checkpoint.config
        self.name = checkpoint.origin
        self.runtime = runtime
        self.fingerprint = checkpoint.fingerprint
        self.configuration = json.dumps(asdict(config), sort_keys=True)
        self.prompt_kinds = frozenset({"text", "visual"} if config.prompt_layers else {"text"})
        self.max_batch_size = _GPU_BATCH_SIZE if runtime.device.type == "cuda" else 1
        self.encoding_bytes = config.encoding_bytes
        self.network = checkpoint.build_network().requires_grad_(False)
        for module in self.network.children():
            if module is not self.network.bert:  # BERT's weights are read from disk only if names are given.
                self._move_to_device(module)
        optimize_network(self.network, runtime.device)
        if runtime.precision == "int8":
            quantize_network(self.network)
        if runtime.device.type == "cuda":
            cache_geometry(self.network)
        self._is_compiled = False
        self._tokenizer_file = checkpoint.tokenizer_file
        self._caption_cache: dict[tuple[TokenizedPhrase, ...], tuple[Captions, Tensor]] = {}

    def optimize_for_job(self, image_count: int) -> None:
        is_worthwhile = self.runtime.device.type == "cuda" and image_count >= _MIN_COMPILED_JOB_SIZE
        if is_worthwhile and not self._is_compiled and can_compile(self.runtime.device):
            logger.info("Compiling the network for %d images, which delays the first batches.", image_count)
            compile_layers(self.network)
            self._is_compiled = True

    def get_batch_key(self, size_wh: tuple[int, int]) -> tuple[int, int]:
        return compute_resized_size(size_wh, self.network.config.short_side, self.network.config.long_side)

    def preprocess_image(self, image: Image.Image) -> ResizedImage:
        size_wh = self.get_batch_key(image.size)
        if self.runtime.device.type == "cuda":
            return ResizedImage(upload_resized_image(image, size_wh, self.runtime.device), image.size)
        return ResizedImage(torch.from_numpy(np.array(image.resize(size_wh, Image.Resampling.BILINEAR))), image.size)

    def encode_batch(self, inputs: Sequence[ResizedImage], prompt_kinds: Set[PromptKind]) -> list[Encoding]:
        def encode_images() -> list[Encoding]:
            tokens, grid = self.network.extract_features(_stack([self._upload(image.pixels) for image in inputs]))
            rows = zip(inputs, _unstack(tokens), strict=True)
            encodings = [Encoding(image.original_size_wh, image_tokens, grid) for image, image_tokens in rows]
            if "visual" in prompt_kinds:
                self._get_memory(encodings)
            return encodings

        return self.runtime.run_inference(encode_images)

    def embed_batch(self, encodings: Sequence[Encoding], boxes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        self.require_promptable()

        def embed_boxes() -> Tensor:
            normalized = [
                [normalize_boxes(class_boxes.float(), encoding.size_wh) for class_boxes in by_class]
                for encoding, by_class in zip(encodings, boxes, strict=True)
            ]
            tokens = _stack([encoding.tokens for encoding in encodings])
            examples = pad_examples(normalized, self.runtime.device)
            return self.network.embed_examples(tokens, self._get_memory(encodings), encodings[0].grid, examples).cpu()

        prompts = self.runtime.run_inference(embed_boxes)
        return [image_prompts[: len(by_class)] for image_prompts, by_class in zip(prompts, boxes, strict=True)]

    def predict_batch(self, encodings: Sequence[Encoding], prompts: Sequence[PromptInput]) -> Iterator[CandidateBatch]:
        vectors_by_index = {}
        indices_by_phrases = defaultdict(list)
        for index, image_prompts in enumerate(prompts):
            if not isinstance(image_prompts, Tensor):
                indices_by_phrases[self._tokenize_phrases(image_prompts)].append(index)
            elif len(image_prompts):
                vectors_by_index[index] = image_prompts
        if vectors_by_index:
            self.require_promptable()
            yield self.runtime.run_inference(partial(self._predict_visual, encodings, vectors_by_index))
        for phrases, indices in indices_by_phrases.items():
            for labels in self._tokenizer.pack_phrases(phrases):
                yield self.runtime.run_inference(partial(self._predict_text, encodings, indices, phrases, labels))

    def encode(self, image: Image.Image) -> Encoding:
        return self.encode_batch([self.preprocess_image(image)], frozenset())[0]

    def embed(self, encoded: Encoding, boxes_by_class: Sequence[Tensor]) -> Tensor:
        return self.embed_batch([encoded], [boxes_by_class])[0]

    def predict(self, encoded: Encoding, prompts: PromptInput) -> Iterator[Candidates]:
        for batch in self.predict_batch([encoded], [prompts]):
            features = None if batch.features is None else batch.features[0].cpu()
            yield Candidates(batch.boxes[0].cpu(), batch.scores[0].cpu(), batch.labels[0].cpu(), features)

    def score(self, features: Tensor, prompts: Tensor) -> Tensor:
        bias = self.network.decoder.layers[-1].get_parameter("head.bias")
        return compute_similarity(features[None], PromptEmbeddings(prompts[None]))[0] + bias.to(features.device)

    def _predict_visual(self, encodings: Sequence[Encoding], vectors_by_index: dict[int, Tensor]) -> CandidateBatch:
        encodings = [encodings[index] for index in vectors_by_index]
        vectors = list(vectors_by_index.values())
        labels = pad_sequence([torch.arange(len(rows)) for rows in vectors], batch_first=True, padding_value=-1)
        padding_mask = self._upload(labels < 0) if len(set(map(len, vectors))) > 1 else None
        prompts = PromptEmbeddings(self._upload(pad_sequence(vectors, batch_first=True)), padding_mask)
        prediction = self.network.decode(self._get_memory(encodings), encodings[0].grid, prompts)[-1]
        boxes = self._denormalize_boxes(prediction.boxes, encodings)
        scores = prediction.compute_logits(prompts).sigmoid()
        return CandidateBatch(list(vectors_by_index), boxes, scores, self._upload(labels), prediction.features)

    def _predict_text(
        self, encodings: Sequence[Encoding], indices: list[int], phrases: tuple[TokenizedPhrase, ...], labels: range
    ) -> CandidateBatch:
        encodings = [encodings[index] for index in indices]
        caption, words = self._encode_caption(phrases[labels.start : labels.stop])
        captions = Captions(*(column.expand(len(indices), -1) for column in caption))
        tokens, grid = _stack([encoding.tokens for encoding in encodings]), encodings[0].grid
        memory, prompts = self.network.fuse_text(tokens, grid, words.expand(len(indices), -1, -1), captions)
        prediction = self.network.decode(memory, grid, prompts)[-1]
        local_labels = torch.arange(len(labels), device=self.runtime.device)
        is_name_token = (local_labels == caption.labels.T).float()  # [T, P]
        with torch.autocast(self.runtime.device.type, enabled=False):
            scores = prediction.compute_logits(prompts).sigmoid() @ is_name_token / is_name_token.sum(0).clamp_min(1)
        boxes = self._denormalize_boxes(prediction.boxes, encodings)
        return CandidateBatch(indices, boxes, scores, (local_labels + labels.start).expand(len(indices), -1))

    def _get_memory(self, encodings: Sequence[Encoding]) -> Tensor:
        if missing := [encoding for encoding in encodings if encoding.memory is None]:
            tokens = _stack([encoding.tokens for encoding in missing])
            memories = self.network.enhancer.run_visual_route(tokens, missing[0].grid)
            for encoding, memory in zip(missing, _unstack(memories), strict=True):
                encoding.memory = memory
        return _stack([encoding.memory for encoding in encodings if encoding.memory is not None])

    def _tokenize_phrases(self, phrases: Sequence[str]) -> tuple[TokenizedPhrase, ...]:
        return tuple(map(self._tokenizer.tokenize_phrase, phrases))

    def _encode_caption(self, phrases: tuple[TokenizedPhrase, ...]) -> tuple[Captions, Tensor]:
        """Return a caption and BERT's output for it. Every image of a run shares them, so they are cached."""
        if phrases not in self._caption_cache:
            if len(self._caption_cache) >= _CAPTION_CACHE_SIZE:
                self._caption_cache.clear()
            caption = self._tokenizer.make_captions([phrases], self.runtime.device)
            with torch.autocast(self.runtime.device.type, enabled=False):
                self._caption_cache[phrases] = caption, self.network.bert.to(self.runtime.device)(caption)
        return self._caption_cache[phrases]

    @cached_property
    def _tokenizer(self) -> CaptionTokenizer:
        return CaptionTokenizer(read_tokenizer(self._tokenizer_file))

    def _denormalize_boxes(self, boxes: Tensor, encodings: Sequence[Encoding]) -> Tensor:
        return denormalize_boxes(boxes, self._upload(torch.tensor([[encoding.size_wh] for encoding in encodings])))

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.runtime.device, non_blocking=True)

    def _move_to_device(self, module: nn.Module) -> None:
        """Also cast the weights of linear layers, once instead of at every call."""
        for child in module.to(self.runtime.device).modules():
            if isinstance(child, Linear) and not isinstance(child, Float32Linear):
                child.to(self.runtime.dtype)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _unstack(batch: Tensor) -> list[Tensor]:
    """Copy the rows, so that caching one does not keep the whole batch in memory."""
    return [batch[0]] if len(batch) == 1 else [row.clone() for row in batch]
