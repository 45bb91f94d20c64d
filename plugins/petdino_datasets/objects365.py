"""Objects365 v1 and v2."""

from typing import Any

from petdino_core.data import Category
from petdino_datasets.coco import Coco

NAME_CORRECTIONS = {
    "Moniter/TV": "Monitor/TV",
    "Bakset": "Basket",
    "Ballon": "Balloon",
    "Dinning Table": "Dining Table",
    "Tea pot": "Teapot",
    "Billards": "Billiards",
    "Extention Cord": "Extension Cord",
    "Hotair ballon": "Hot air balloon",
    "Hamimelon": "Hami melon",
    "Mushroon": "Mushroom",
    "Tape Measur/ Ruler": "Tape Measure/ Ruler",
    "Campel": "Camel",
    "Meat ball": "Meatball",
    "Buttefly": "Butterfly",
    "Noddles": "Noodles",
    "Table Teniis paddle": "Table Tennis paddle",
}
"""Misspelt names in v2, which a text encoder would tokenize incorrectly."""


class Objects365(Coco):
    """Objects365 v1 (objects365_SPLIT.json) and v2 (zhiyuan_objv2_SPLIT.json), with train/ and val/."""

    overrules = ("coco", "odvg")
    file_stem = r"(?:objects365|zhiyuan_objv2)_(.+)"

    def parse_category(self, item: dict[str, Any]) -> Category:
        category = super().parse_category(item)
        name = category.name.strip()
        return category._replace(name=NAME_CORRECTIONS.get(name, name))
