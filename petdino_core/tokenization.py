"""Converts phrases to the input tensors of the text route."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

from petdino_core.errors import PetDinoError
from petdino_core.model.text import Captions
from petdino_core.structures.phrases import Caption

MAX_TOKENS = 256
"""The longest caption that the weights were trained on."""
_SPECIAL_TOKEN_COUNT = 2
_CACHE_SIZE = 65536


class TokenizedPhrase(NamedTuple):
    token_ids: tuple[int, ...]
    """Including the closing dot."""
    name_span: range
    """The indices of the tokens of the name itself, which are the ones scored."""


class CaptionTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._vocabulary = tokenizer.get_vocab()
        self._encode_text = lru_cache(_CACHE_SIZE)(lambda text: tokenizer.encode(text, add_special_tokens=False).ids)

    def tokenize_phrase(self, phrase: str) -> TokenizedPhrase:
        name = self._encode_text(phrase)
        if self._vocabulary["[UNK]"] in name or (phrase.strip() and not name):
            raise PetDinoError(
                f"The text encoder cannot tokenize {phrase!r}; reword it, or give example boxes instead."
            )
        prefix = self._encode_text(phrase.prefix) if isinstance(phrase, Caption) else []
        suffix = self._encode_text(phrase.suffix) if isinstance(phrase, Caption) else []
        token_ids = (*prefix, *name, *suffix, self._vocabulary["."])
        if len(token_ids) + _SPECIAL_TOKEN_COUNT > MAX_TOKENS:
            raise PetDinoError(f"The name {phrase[:30]!r}... is longer than a caption's {MAX_TOKENS} tokens.")
        return TokenizedPhrase(token_ids, range(len(prefix), len(prefix) + len(name)))

    def pack_phrases(self, phrases: Sequence[TokenizedPhrase]) -> Iterator[range]:
        """Yield consecutive ranges of phrases that each fit one caption."""
        start = 0
        token_count = _SPECIAL_TOKEN_COUNT
        for index, phrase in enumerate(phrases):
            if token_count + len(phrase.token_ids) > MAX_TOKENS:
                yield range(start, index)
                start = index
                token_count = _SPECIAL_TOKEN_COUNT
            token_count += len(phrase.token_ids)
        if phrases:
            yield range(start, len(phrases))

    def make_captions(self, phrases_by_image: Sequence[Sequence[TokenizedPhrase]], device: torch.device) -> Captions:
        tables = []
        for phrases in phrases_by_image:
            rows = [(self._vocabulary["[CLS]"], 0, 0, -1)]  # token id, position, group id, label
            for label, phrase in enumerate(phrases):
                for position, token_id in enumerate(phrase.token_ids):
                    rows.append((token_id, position, label + 1, label if position in phrase.name_span else -1))
            rows.append((self._vocabulary["[SEP]"], 0, len(phrases) + 1, -1))
            tables.append(torch.tensor(rows))
        padded = pad_sequence(tables, batch_first=True, padding_value=-1).to(device, non_blocking=True)
        token_ids, positions, group_ids, labels = padded.unbind(-1)
        return Captions(token_ids.clamp_min(0), positions.clamp_min(0), group_ids, labels)
