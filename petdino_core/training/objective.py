"""One forward pass of PET-DINO's training, by the text or the visual route: from a batch to its losses."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from petdino_core.model.heads import PromptEmbeddings
from petdino_core.model.network import Network
from petdino_core.model.visual_prompts import pad_examples
from petdino_core.tokenization import CaptionTokenizer
from petdino_core.training.batches import PromptedBatch, Target
from petdino_core.training.denoising import add_noise
from petdino_core.training.loss import LOSS_TERMS, PaddedTargets, compute_losses, match_queries
from petdino_core.training.prompting import ClassPrompts, CueBank, enrich_prompts
from petdino_core.training.recipe import Recipe


def compute_batch_losses(
    network: Network, batch: PromptedBatch, recipe: Recipe, cue_bank: CueBank, tokenizer: CaptionTokenizer
) -> tuple[Tensor, Tensor]:
    """Return the losses [S, 3] of the matched queries, proposals first, and of denoising. Update `cue_bank`."""
    device = network.enhancer.level_embedding.device
    padding_mask = None if batch.padding_mask is None else batch.padding_mask.to(device, non_blocking=True)
    tokens, grid = network.extract_features(batch.pixels.to(device, non_blocking=True), padding_mask)
    if batch.is_text:
        captions = tokenizer.make_captions([target.phrases for target in batch.targets], device)
        memory, prompts = network.fuse_text(tokens, grid, network.bert(captions), captions)
        labels = pad_sequence([torch.tensor([-1, *target.prompt_labels]) for target in batch.targets], batch_first=True)
        prompt_labels = labels.to(device, non_blocking=True).gather(1, captions.labels + 1)
    else:
        memory = network.enhancer.run_visual_route(tokens, grid)
        examples = [[target.boxes[list(indices)] for indices in target.example_indices] for target in batch.targets]
        vectors = network.embed_examples(tokens, memory, grid, pad_examples(examples, device))
        image_prompts = [
            ClassPrompts(target.prompt_labels, image_vectors[: len(target.prompt_labels)])
            for target, image_vectors in zip(batch.targets, vectors, strict=True)
        ]
        image_prompts, new_cues = enrich_prompts(image_prompts, recipe, cue_bank)
        if new_cues:
            cue_bank.push(ClassPrompts.concatenate(new_cues))
        prompts, prompt_labels = _pad_prompts(image_prompts)
    denoising = add_noise(batch.targets, recipe.denoising_queries, network.config.denoising_labels, device)
    proposals, *layers = network.decode(memory, grid, prompts, denoising.queries if denoising else None)

    with torch.autocast(device.type, enabled=False):
        targets = _pad_targets(batch.targets, prompt_labels)
        logits = torch.stack([layer.compute_logits(prompts) for layer in layers])
        boxes = torch.stack([layer.boxes for layer in layers])
        noised_count = logits.shape[2] - proposals.boxes.shape[1]
        denoising_losses = logits.new_zeros(len(layers), len(LOSS_TERMS))
        if denoising:
            noised_outputs = logits[:, :, :noised_count], boxes[:, :, :noised_count]
            denoising_losses = compute_losses(*noised_outputs, targets, denoising.matches, denoising.weights)
        logits = torch.cat([proposals.compute_logits(prompts)[None], logits[:, :, noised_count:]])
        boxes = torch.cat([proposals.boxes[None], boxes[:, :, noised_count:]])
        matches = match_queries(logits, boxes, targets)
        return compute_losses(logits, boxes, targets, matches), denoising_losses


def _pad_prompts(images: Sequence[ClassPrompts]) -> tuple[PromptEmbeddings, Tensor]:
    """Return the prompts and their labels [B, P]. P is at least 1, even if no image has a prompt."""
    length = max(1, *(len(image.labels) for image in images))
    vectors = torch.stack([F.pad(image.vectors, (0, 0, 0, length - len(image.labels))) for image in images])
    labels = torch.tensor([image.labels + [-1] * (length - len(image.labels)) for image in images])
    labels = labels.to(vectors.device, non_blocking=True)
    return PromptEmbeddings(vectors, labels < 0), labels


def _pad_targets(targets: Sequence[Target], prompt_labels: Tensor) -> PaddedTargets:
    """Padded boxes get the label -2, which differs from the -1 of padded prompts."""
    boxes = pad_sequence([F.pad(target.boxes, (0, 0, 0, 1)) for target in targets], batch_first=True)
    labels = pad_sequence([F.pad(target.labels, (0, 1), value=-2) for target in targets], True, padding_value=-2)
    boxes, labels = (tensor.to(prompt_labels.device, non_blocking=True) for tensor in (boxes, labels))
    positive_map = labels[:, :, None] == prompt_labels[:, None]
    return PaddedTargets(boxes, positive_map.float(), [len(target.boxes) for target in targets])
