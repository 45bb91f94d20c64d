"""From class names to the phrases that a text encoder reads."""

import re
from collections import Counter
from collections.abc import Sequence


class Caption(str):
    """A name inside a sentence, as in "there is a [package] on the porch". Only the name's own words are scored."""

    prefix: str
    suffix: str

    def __new__(cls, name: str, prefix: str = "", suffix: str = "") -> Caption:
        caption = super().__new__(cls, name)
        caption.prefix, caption.suffix = prefix, suffix
        return caption


def clean_class_name(name: str) -> str:
    """Remove parenthesized text and replace underscores with spaces, as the authors' code does."""
    return re.sub(r"\(.*\)", "", name).replace("_", " ").replace("  ", " ")


def make_distinct_phrases(names: Sequence[str]) -> list[str]:
    """Apply `clean_class_name`, but keep the parentheses of a name that would become empty or a duplicate."""
    cleaned = [clean_class_name(name).strip() for name in names]
    counts = Counter(phrase.lower() for phrase in cleaned)
    return [
        phrase if phrase and counts[phrase.lower()] == 1 else name.replace("_", " ")
        for name, phrase in zip(names, cleaned, strict=True)
    ]
