"""The Judge's network: a Q-Former and two projections, which feed a language model with LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from petdino_agentdet.blackboard import References
from petdino_agentdet.box_tokens import (
    END,
    FOURIER_WIDTH,
    IMAGE_END,
    IMAGE_START,
    REFERENCES_END,
    REFERENCES_START,
    TEXT_OFFSET,
    compute_fourier_features,
    encode_boxes,
    make_coordinate_basis,
    make_soft_targets,
)
from petdino_agentdet.knowledge_base import KnowledgeBase
from petdino_agentdet.pretrained import load_frozen_model, load_tokenizer
from petdino_agentdet.qformer import HINT_CHANNELS, QFormer
from petdino_agentdet.recipe import NetworkSettings
from petdino_agentdet.regions import FULL_IMAGE_BOX, compute_coverage
from petdino_core.errors import PetDinoError
from petdino_core.runtime import Runtime

IGNORE_INDEX = -100
_LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "gate_proj"]


@dataclass(frozen=True, eq=False)
class JudgePrompt:
    """A request for every box of a class or, with `draft_box` [4], for a refinement of that box."""

    name: str
    patches: Tensor
    frame: Tensor
    references: References | None = None
    draft_box: Tensor | None = None

    def make_hints(self) -> Tensor:
        grid_size = self.patches.shape[1]
        hints = torch.zeros(HINT_CHANNELS, grid_size, grid_size)
        if self.references:
            hints[:3] = F.interpolate(self.references.similarity_maps[None], grid_size, mode="bilinear")[0]
            hints[3] = 0.25
        if self.draft_box is not None:
            hints[4] = compute_coverage(self.draft_box[None], grid_size)[0]
        return hints


def splice_visual_tokens(text: Tensor, labels: Tensor, visual: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """Put `visual` [M, D] between the delimiters at `start` and `end` of `text` [L, D], masked from the loss."""
    ignored = labels.new_full((len(visual),), IGNORE_INDEX)
    return torch.cat([text[: start + 1], visual, text[end:]]), torch.cat([labels[: start + 1], ignored, labels[end:]])


class JudgeNetwork(nn.Module):
    """The attribute names of modules and parameters are keys of stored weights.

    `coordinates_in` and `marks_in` embed the coordinate and special tokens, and `answers_out` is their output head.
    """

    def __init__(
        self, settings: NetworkSettings, patch_width: int, knowledge_base: KnowledgeBase, runtime: Runtime
    ) -> None:
        super().__init__()
        self.tokenizer = load_tokenizer(settings.language)
        # On a CPU, eager attention is faster than the fused kernel for sequences this short.
        attention = "eager" if runtime.device.type == "cpu" else None
        self.language = load_frozen_model(
            AutoModelForCausalLM, settings.language, "a language model", runtime, attn_implementation=attention
        )
        lora_config = peft.LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            lora_dropout=settings.lora_dropout,
            target_modules=_LORA_TARGETS,
        )
        try:
            # The list keeps nn.Module from registering the language model's weights a second time.
            self._peft_models = [peft.get_peft_model(self.language, lora_config)]
        except ValueError as error:
            raise PetDinoError(
                f"parts.language = {settings.language} has none of the LoRA targets {', '.join(_LORA_TARGETS)}; "
                "choose a model with Llama's or Qwen's layer names."
            ) from error
        text_embeddings = self.language.get_input_embeddings().weight
        width = text_embeddings.shape[1]
        self._embedding_std = float(text_embeddings[:1000].float().std())
        self.qformer = QFormer(patch_width, width, settings.qformer_width, settings.qformer_layers, settings.queries)
        self.image_projection = nn.Linear(settings.qformer_width, width)
        reference_width = knowledge_base.class_means.shape[1] + knowledge_base.phrase_embeddings.shape[1] + 1
        self.reference_projection = nn.Linear(reference_width + 4 * FOURIER_WIDTH, width)
        self.coordinates_in = nn.Linear(FOURIER_WIDTH, width)
        self.marks_in = nn.Parameter(torch.randn(TEXT_OFFSET - END, width))
        self.answers_out = nn.Linear(width, FOURIER_WIDTH + 2)
        nn.init.zeros_(self.answers_out.weight)
        self.to(runtime.device)

    @property
    def device(self) -> torch.device:
        return self.marks_in.device

    def get_trainable_weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.named_parameters() if parameter.requires_grad}

    def merge_adapters(self) -> None:
        self._peft_models.pop().merge_and_unload()

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        coordinate_table = 3 * self.coordinates_in(make_coordinate_basis(self.device))
        added_table = self._embedding_std * torch.cat([coordinate_table, self.marks_in])
        text_embeddings = self.language.get_input_embeddings()((tokens - TEXT_OFFSET).clamp(min=0))
        added_embeddings = added_table[tokens.clamp(max=TEXT_OFFSET - 1)]
        return torch.where(tokens[..., None] < TEXT_OFFSET, added_embeddings, text_embeddings)

    def compute_log_probs(self, hidden: Tensor) -> Tensor:
        """Return the next token's log-probabilities [N, vocabulary size], text tokens included."""
        coefficients, coordinate_bias, end_logits = self.answers_out(hidden).float().split([FOURIER_WIDTH, 1, 1], 1)
        coordinate_logits = coefficients @ make_coordinate_basis(self.device).T / 4 + coordinate_bias
        delimiter_logits = end_logits.new_full((len(hidden), TEXT_OFFSET - END - 1), -torch.inf)
        text_logits = self.language.lm_head(hidden).float()
        return torch.cat([coordinate_logits, end_logits, delimiter_logits, text_logits], 1).log_softmax(1)

    def run_qformer(self, prompts: Sequence[JudgePrompt]) -> tuple[Tensor, Tensor]:
        """Return the Q-Former's queries and maps."""
        embed_text = self.language.get_input_embeddings()
        names = [embed_text(self._tokenize_text(f" {prompt.name.lower()}")).float().mean(0) for prompt in prompts]
        patches = torch.stack([prompt.patches for prompt in prompts]).to(self.device)
        hints = torch.stack([prompt.make_hints() for prompt in prompts]).to(self.device)
        frames = torch.stack([prompt.frame for prompt in prompts]).to(self.device)
        return self.qformer(patches, hints, torch.stack(names), frames)

    def build_sequences(
        self, prompts: Sequence[JudgePrompt], queries: Tensor, targets: Sequence[Tensor] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the embeddings of each prompt and its target tokens, and labels that ignore all but the target."""
        prefixes = [self._tokenize_prompt(prompt) for prompt in prompts]
        targets = [target.to(self.device) for target in targets] if targets else [prefix[:0] for prefix in prefixes]
        token_rows = [torch.cat(pair) for pair in zip(prefixes, targets, strict=True)]
        texts = self.embed_tokens(torch.cat(token_rows)).split([len(row) for row in token_rows])
        images = 2 * self._embedding_std * self.image_projection(queries)
        sequences, label_rows = [], []
        for prompt, prefix, target, text, image in zip(prompts, prefixes, targets, texts, images, strict=True):
            labels = F.pad(target, (len(prefix), 0), value=IGNORE_INDEX)
            start = prefix.tolist().index(IMAGE_START)
            text, labels = splice_visual_tokens(text, labels, image, start, start + 1)
            if prompt.references:
                start = prefix.tolist().index(REFERENCES_START)
                references = self._embed_references(prompt.references, prompt.frame)
                text, labels = splice_visual_tokens(text, labels, references, start, start + 1)
            sequences.append(text.to(self.language.dtype))
            label_rows.append(labels)
        return sequences, label_rows

    def compute_language_loss(
        self, prompts: Sequence[JudgePrompt], queries: Tensor, targets: Sequence[Tensor]
    ) -> Tensor:
        sequences, label_rows = self.build_sequences(prompts, queries, targets)
        inputs = pad_sequence([sequence[:-1] for sequence in sequences], batch_first=True)
        labels = pad_sequence([row[1:] for row in label_rows], batch_first=True, padding_value=IGNORE_INDEX)
        with disable_input_dtype_casting(self.language):  # Autocast would only cast the inputs back.
            hidden = self.language.model(inputs_embeds=inputs, use_cache=False).last_hidden_state
        is_target = labels != IGNORE_INDEX
        log_probs = self.compute_log_probs(hidden[is_target])[:, : END + 1]
        return -(log_probs * make_soft_targets(labels[is_target])).sum()

    def _tokenize_text(self, text: str) -> Tensor:
        return torch.tensor(self.tokenizer.encode(text, add_special_tokens=False).ids, device=self.device)

    def _tokenize_prompt(self, prompt: JudgePrompt) -> Tensor:
        """The tokens are the task and class name, the image's width and height, any draft box, and the delimiters."""
        task = "Find" if prompt.draft_box is None else "Refine"
        text_tokens = self._tokenize_text(f"{task} {prompt.name.lower()}") + TEXT_OFFSET
        added_tokens = encode_boxes(FULL_IMAGE_BOX[None], prompt.frame)[0, 2:].tolist()
        if prompt.draft_box is not None:
            added_tokens += encode_boxes(prompt.draft_box[None], prompt.frame)[0].tolist()
        if prompt.references:
            added_tokens += [REFERENCES_START, REFERENCES_END]
        return torch.cat([text_tokens, text_tokens.new_tensor([*added_tokens, IMAGE_START, IMAGE_END])])

    def _embed_references(self, references: References, frame: Tensor) -> Tensor:
        box_features = compute_fourier_features(references.boxes * frame).flatten(1) / 4
        vectors = torch.cat([references.vectors, box_features], 1)
        return 8 * self._embedding_std * self.reference_projection(vectors.to(self.device))
