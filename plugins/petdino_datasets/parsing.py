"""Parsing the values that annotation formats have in common."""

import unicodedata
from typing import Any

NORMALIZED_SIZE = (1, 1)
"""The `Picture.size` of an image whose box coordinates run from 0 to 1."""


def parse_id(value: Any) -> int | str:
    """Return the same id for 7, 7.0 and "7"."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and str(int(value)) == value else value
    if value is None:
        raise ValueError("an id or a class is null")
    return int(value)


def parse_class_name(value: Any) -> str:
    """Normalize a name that serves as the class id and is repeated for each box."""
    if value is None or not str(value).strip():
        raise ValueError("a box has no class name")
    return unicodedata.normalize("NFC", str(value).strip())


def parse_category_name(category_id: int | str, value: Any) -> str:
    """Return a name from a list of classes unchanged."""
    if value is None:
        raise ValueError(f"the name of class {category_id} is null; give it a name")
    return str(value)


def parse_flag(value: Any) -> bool:
    return value in (1, "1", "1.0", "true", "True")


def parse_size(width: Any, height: Any) -> tuple[int, int]:
    """Return 0 for an absent value, which makes the index read the size from the image."""
    return round(float(width or 0)), round(float(height or 0))


def parse_box(values: Any) -> tuple[float, float, float, float]:
    try:
        first, second, third, fourth = values
        return float(first), float(second), float(third), float(fourth)
    except TypeError, ValueError:
        raise ValueError(f"a box must be four numbers, not {values!r:.80}") from None
