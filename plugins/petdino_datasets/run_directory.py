"""The reviewed images of a `petdino detect` run."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from petdino_core import PetDinoError
from petdino_core.data import DATABASE_FILE, WHOLE, Adapter, Box, Category, Dropped, Picture, Record, Sources
lazy from petdino_core.labelling import LabelStore


class RunDirectory(Adapter):
    """The --out of `petdino detect`: its reviewed images, and none of its predictions."""

    overrules = ("coco", "cvat", "cvat-xml", "label-studio", "labelme", "lvis", "odvg", "voc", "yolo")
    is_reviewed = True

    def splits(self) -> Mapping[str, Path]:
        if (self.location / DATABASE_FILE).exists() or LabelStore(self.location).exists():
            return {WHOLE: self.location}
        return {}

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        store = LabelStore(split)
        sources.watch(store.path)
        sources.watch(store.directory)
        stored_images = sorted(store.load().items(), key=lambda item: item[1].name)
        images = {digest: image for digest, image in stored_images if image.annotations.complete}
        if not images:
            raise PetDinoError(
                f"{split} has no reviewed image, and predictions are not labels; give it corrected labels with "
                "`petdino accept` or `petdino detect --keep-labels`."
            )
        yield from [Dropped("images that are only partly reviewed")] * (len(stored_images) - len(images))
        class_names = {box.name for image in images.values() for box in image.annotations.boxes}
        yield from (Category(name, name) for name in sorted(class_names))
        for digest, image in images.items():
            path = store.directory / image.file_name
            name = image.name.encode(errors="backslashreplace").decode()
            yield Picture(digest, name, path if path.exists() else None, image.size)
            for class_name, (x1, y1, x2, y2), _, is_crowd in image.annotations.boxes:
                yield Box(digest, class_name, x1, y1, x2, y2, is_crowd)
