from collections.abc import Iterator
from pathlib import Path

from petdino_core.data import WHOLE, Adapter, Box, Category, Picture, Record, Sources


class CsvBoxes(Adapter):
    """A directory of images with boxes.csv, whose columns are image, label, x1, y1, x2, y2."""

    def splits(self) -> dict[str, Path]:
        path = self.location / "boxes.csv"
        return {WHOLE: path} if path.is_file() else {}

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        rows = sources.rows(split)
        next(rows, None)  # Skip the header.
        seen_images = set()
        for image, label, x1, y1, x2, y2 in rows:
            if image not in seen_images:
                seen_images.add(image)
                yield Picture(id=image, name=image, path=sources.find(image, [self.location]))
            yield Category(id=label, name=label)
            yield Box(image, label, float(x1), float(y1), float(x2), float(y2))
