"""The Judge: it generates boxes for the classes that Scout posted, and then refines each box."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from petdino_agentdet.blackboard import Blackboard
from petdino_agentdet.box_tokens import END, MAX_COORDINATE, ParseFailure, compute_frame, parse_box
from petdino_agentdet.network import JudgeNetwork, JudgePrompt
from petdino_agentdet.pretrained import VisionEncoder
from petdino_agentdet.recipe import InferenceSettings
from petdino_core.runtime import Runtime

_PROMPT_BATCH_SIZE = 16
_COORDINATE_TOLERANCE = 5
"""A coordinate's confidence sums the probabilities within this many steps, which encode nearly the same box."""


class DecodingState:
    """A batch of partial sequences: their key-value cache, and each row's next-token `log_probs`."""

    def __init__(self, network: JudgeNetwork, prompts: Sequence[JudgePrompt]) -> None:
        self._network = network
        self._cache = None
        queries, _ = network.run_qformer(prompts)
        sequences, _ = network.build_sequences(prompts, queries)
        masks = [torch.ones(len(sequence), dtype=torch.long, device=network.device) for sequence in sequences]
        self._attention_mask = pad_sequence(masks, batch_first=True, padding_side="left")
        self._run_language_model(pad_sequence(sequences, batch_first=True, padding_side="left"))

    def append_tokens(self, rows: Tensor, tokens: Tensor) -> None:
        """Keep only `rows`, which may repeat, and append one token to each."""
        rows = rows.to(self._network.device)
        assert self._cache is not None
        self._cache.reorder_cache(rows)
        self._attention_mask = F.pad(self._attention_mask[rows], (0, 1), value=1)
        self._run_language_model(self._network.embed_tokens(tokens.to(rows.device))[:, None])

    def search_box(self, rows: Tensor, beam_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Beam-search the next box of each of `rows`.

        Returns its tokens [N, 4], the geometric mean of their confidences, and the row that holds the first three.
        """
        row_count = len(rows)
        log_probs = self.log_probs[rows].index_fill(1, torch.tensor(END), -torch.inf).log_softmax(1)
        vocabulary_size = log_probs.shape[1]
        tokens = rows.new_empty(row_count, 0)
        confidences = torch.ones(row_count)
        beam_scores = torch.zeros(row_count)
        for position in range(4):
            if position > 0:
                self.append_tokens(rows, tokens[:, -1])
                rows = torch.arange(len(tokens))
                log_probs = self.log_probs
            candidate_scores = (beam_scores[:, None] + log_probs).view(row_count, -1)
            top = candidate_scores.topk(beam_count if position < 3 else 1)
            flat_indices = (top.indices + torch.arange(row_count)[:, None] * candidate_scores.shape[1]).flatten()
            parents = flat_indices // vocabulary_size
            next_tokens = flat_indices % vocabulary_size
            is_near = (torch.arange(MAX_COORDINATE + 1) - next_tokens[:, None]).abs() <= _COORDINATE_TOLERANCE
            confidences = confidences[parents] * (log_probs[parents, : MAX_COORDINATE + 1].exp() * is_near).sum(1)
            tokens = torch.cat([tokens[parents], next_tokens[:, None]], 1)
            beam_scores = top.values.flatten()
            rows = rows[parents]
        return tokens, confidences.clamp(max=1) ** 0.25, rows

    def _run_language_model(self, embeddings: Tensor) -> None:
        language = self._network.language
        output = language.model(
            inputs_embeds=embeddings.to(language.dtype),
            attention_mask=self._attention_mask,
            position_ids=(self._attention_mask.cumsum(1) - 1).clamp(min=0)[:, -embeddings.shape[1] :],
            cache=self._cache,
            use_cache=True,
        )
        self._cache = output.cache
        self.log_probs = self._network.compute_log_probs(output.last_hidden_state[:, -1]).cpu()


@dataclass(eq=False)
class Judge:
    network: JudgeNetwork
    encoder: VisionEncoder
    settings: InferenceSettings
    runtime: Runtime
    box_counts: Counter[str] = field(default_factory=Counter)
    """Running totals: "generated" counts every box, and each `ParseFailure` the boxes dropped for that reason."""

    def __call__(self, blackboard: Blackboard) -> dict[str, Tensor]:
        patches = blackboard.features.get_patches(self.encoder)
        frame = compute_frame(blackboard.features.image.size)
        references = blackboard.references.result()
        prompts = [JudgePrompt(name, patches, frame, references.get(name)) for name in blackboard.cues.result()]
        detections = self._generate_boxes(prompts, self.settings.max_box_count, self.settings.least_chance)
        if self.settings.refine:
            self._refine_boxes(prompts, detections)
        return {prompt.name: torch.stack(rows) for prompt, rows in zip(prompts, detections, strict=True) if rows}

    def _refine_boxes(self, prompts: Sequence[JudgePrompt], detections: list[list[Tensor]]) -> None:
        """Update the boxes of `detections` in place. A box whose refinement does not parse is unchanged."""
        drafts = [(prompt, row) for prompt, rows in zip(prompts, detections, strict=True) for row in rows]
        refinement_prompts = [replace(prompt, references=None, draft_box=row[:4]) for prompt, row in drafts]
        refinements = self._generate_boxes(refinement_prompts, max_box_count=1, min_probability=0)
        for (_, row), refined_rows in zip(drafts, refinements, strict=True):
            if refined_rows:
                row[:4] = refined_rows[0][:4]

    def _generate_boxes(
        self, prompts: Sequence[JudgePrompt], max_box_count: int, min_probability: float
    ) -> list[list[Tensor]]:
        """Return each prompt's detections, each a box and its score [5]."""
        detections = []
        with self.runtime.inference():
            for batch in batched(prompts, _PROMPT_BATCH_SIZE, strict=False):
                detections += self._decode_batch(batch, max_box_count, min_probability)
        return detections

    def _decode_batch(
        self, prompts: Sequence[JudgePrompt], max_box_count: int, min_probability: float
    ) -> list[list[Tensor]]:
        """Search one box at a time: over whole sequences, END alone would outscore any four uncertain coordinates."""
        state = DecodingState(self.network, prompts)
        detections: list[list[Tensor]] = [[] for _ in prompts]
        prompt_indices = torch.arange(len(prompts))
        continuation_probs = torch.ones(len(prompts))
        for box_number in range(1, max_box_count + 1):
            continuation_probs = continuation_probs * (1 - state.log_probs[:, END].exp())
            rows = (continuation_probs >= min_probability).nonzero()[:, 0]
            if not len(rows):
                break
            prompt_indices = prompt_indices[rows]
            continuation_probs = continuation_probs[rows]
            tokens, confidences, rows = state.search_box(rows, self.settings.beams)
            scores = continuation_probs * confidences
            for index, box_tokens, score in zip(prompt_indices.tolist(), tokens.tolist(), scores, strict=True):
                self.box_counts["generated"] += 1
                box = parse_box(box_tokens, prompts[index].frame)
                if isinstance(box, ParseFailure):
                    self.box_counts[box] += 1
                else:
                    detections[index].append(torch.cat([box, score[None]]))
            is_active = tokens.amax(1) <= MAX_COORDINATE  # Any other token ends the sequence.
            if box_number == max_box_count or not is_active.any():
                break
            prompt_indices = prompt_indices[is_active]
            continuation_probs = continuation_probs[is_active]
            state.append_tokens(rows[is_active], tokens[is_active, -1])
        return detections
