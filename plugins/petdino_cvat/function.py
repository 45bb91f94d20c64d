"""Implements the `DetectionFunction` protocol of cvat-sdk."""

from importlib.util import find_spec
from pathlib import Path

from PIL import Image
lazy from cvat_sdk import auto_annotation, models

from petdino_cli.detect_arguments import read_class_names
from petdino_cli.prompts import choose_model
from petdino_core import Bank, Detector, PetDinoError, Prompts, load
from petdino_core.errors import UsageError


class DetectionFunction:
    def __init__(self, detector: Detector, prompts: Prompts) -> None:
        self._detector = detector
        self._prompts = prompts
        undetectable_names = set(prompts.bank.missing if prompts.bank else ()).difference(prompts.names)
        labels = [
            auto_annotation.label_spec(name, label, type="rectangle")
            for label, name in enumerate(prompts.class_names)
            if name not in undetectable_names
        ]
        self.spec = auto_annotation.DetectionFunctionSpec(labels=labels)

    def detect(
        self, context: auto_annotation.DetectionFunctionContext, image: Image.Image
    ) -> list[models.LabeledShapeRequest]:
        """`context.conf_threshold` replaces the threshold of every class."""
        detections = self._detector.detect(image, self._prompts, context.conf_threshold)
        rows = zip(detections.labels.tolist(), detections.boxes.tolist(), detections.scores.tolist(), strict=True)
        return [auto_annotation.rectangle(label, box, score=score) for label, box, score in rows]


def create(
    *,
    bank: str | Path | None = None,
    text: str = "",
    classes: str | Path | None = None,
    tile: int | None = None,
    model: str = "",
    device: str | None = None,
    precision: str = "auto",
) -> DetectionFunction:
    """cvat-cli calls this. Parameters are `petdino detect`'s options, with commas between names in `text`."""
    if not find_spec("cvat_sdk"):
        raise PetDinoError('The cvat extra is not installed; in petdino\'s checkout, run: pip install ".[cvat]"')
    names = [name.strip() for name in text.split(",") if name.strip()]
    if classes:
        names += read_class_names(Path(classes).expanduser())
    if not (bank or names):
        raise UsageError("No prompt; give -p bank=str:FILE, -p text=str:NAME,NAME or -p classes=str:FILE.")
    loaded_bank = Bank.load(Path(bank).expanduser()) if bank else None
    detector = load(choose_model(model, loaded_bank), device, precision)
    return DetectionFunction(detector, detector.prepare(names, loaded_bank, tile=tile))
