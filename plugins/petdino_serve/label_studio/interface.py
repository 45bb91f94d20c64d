"""The parts of a project's labelling interface that predictions refer to."""

from collections.abc import Iterable
from dataclasses import dataclass
from xml.etree import ElementTree

from petdino_core.errors import UsageError


@dataclass(frozen=True)
class Label:
    value: str
    """The text that annotators see."""
    stored_name: str
    """The text in results: its alias, or else its value."""
    predicted_values: tuple[str, ...]
    """Other class names that map to it."""


@dataclass(frozen=True)
class Interface:
    control_name: str
    """The name of the `RectangleLabels` tag."""
    image_name: str
    """The name of its `Image` tag."""
    data_key: str
    """The key of the image's location in a task's data."""
    labels: tuple[Label, ...]

    @classmethod
    def parse_xml(cls, text: str) -> Interface:
        """Use the first `RectangleLabels` on an image, preferring one that is not only a tool for prompts."""
        try:
            root = ElementTree.fromstring(text)
        except ElementTree.ParseError as error:
            raise UsageError(f"The labelling interface is not valid XML: {error}.") from error
        sources = {image.get("name"): image.get("value", "") for image in root.iter("Image")}
        controls = [tag for tag in root.iter("RectangleLabels") if sources.get(tag.get("toName"), "").startswith("$")]
        if not controls:
            raise UsageError('The labelling interface needs a <RectangleLabels> for an <Image value="$KEY">; add one.')
        control = min(controls, key=lambda tag: tag.get("smartOnly") == "true")
        labels = tuple(_parse_label(tag) for tag in control.iter("Label") if tag.get("value"))
        image_name = control.get("toName", "")
        return cls(control.get("name", ""), image_name, sources[image_name].removeprefix("$"), labels)

    def match_labels(self, class_names: Iterable[str]) -> dict[str, str]:
        """Map each class that has a label to its stored name. An exact match precedes one that ignores case."""
        stored_names: dict[str, str] = {}
        for label in self.labels:
            stored_names |= dict.fromkeys([*label.predicted_values, label.stored_name], label.stored_name)
        stored_names |= {label.value: label.stored_name for label in self.labels}
        folded_names = {name.casefold(): stored_name for name, stored_name in stored_names.items()}
        return {
            name: stored_names.get(name, folded_names[name.casefold()])
            for name in class_names
            if name.casefold() in folded_names
        }


def _parse_label(tag: ElementTree.Element) -> Label:
    predicted_values = (name.strip() for name in tag.get("predicted_values", "").split(","))
    return Label(tag.attrib["value"], tag.get("alias") or tag.attrib["value"], tuple(filter(None, predicted_values)))
