"""A small labelled set of coloured shapes, in COCO's layout."""

import json

import numpy as np
from PIL import Image, ImageDraw

COLORS = {"red square": "red", "green square": "lime", "blue square": "blue"}


def write_dataset(directory, images=12, empty=(), seed=0):
    """The images whose numbers are in `empty` have no objects. Return the annotation file."""
    rng, records, annotations = np.random.default_rng(seed), [], []
    directory.mkdir(parents=True)
    for number in range(images):
        image = Image.new("RGB", (int(rng.integers(100, 140)), 96), "grey")
        for slot in range(0 if number in empty else rng.integers(1, 3)):
            x, y, side = (int(n) for n in (slot * 50 + rng.integers(2, 14), rng.integers(2, 56), rng.integers(22, 36)))
            label = (number + slot) % len(COLORS)
            ImageDraw.Draw(image).rectangle([x, y, x + side - 1, y + side - 1], list(COLORS.values())[label])
            box = {"bbox": [x, y, side, side], "category_id": label + 1, "image_id": number}
            annotations.append(box | {"id": len(annotations) + 1})
        image.save(directory / f"{number}.png")
        records.append({"id": number, "file_name": f"{number}.png", "width": image.width, "height": image.height})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(COLORS)]
    file = directory / "labels.json"
    file.write_text(json.dumps({"images": records, "annotations": annotations, "categories": categories}))
    return file
