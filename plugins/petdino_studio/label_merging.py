"""Merges labels from a data set or from a run's store with the user's marks."""

from collections.abc import Iterable, Sequence
from uuid import uuid4

from petdino_core.labelling import Box, UserAnnotations
from petdino_studio.operations import AddClass, AddMark, Operation, SetDone
from petdino_studio.project_state import ImageAnnotations, ProjectState, UserMark


def find_overlaps(boxes: Sequence[Sequence[float]], other_boxes: Sequence[Sequence[float]]) -> list[bool]:
    """Return, for each of `boxes`, whether one of `other_boxes` is on the same object."""
    return UserAnnotations([], other_boxes, complete=False).find_overridden(boxes)


def add_classes(state: ProjectState, names: Iterable[str]) -> list[Operation]:
    """Add the classes that `state` lacks, and return the applied operations."""
    existing_names = set(state.class_names.values())
    new_names = [name for name in dict.fromkeys(map(str.strip, names)) if name not in existing_names]
    return _apply_operations(state, [AddClass(class_id=uuid4().hex, name=name) for name in new_names])


def add_labels(state: ProjectState, image_id: str, labels: UserAnnotations) -> list[Operation]:
    """Add `labels` to an image, and return the applied operations. The user's own mark wins an object that has both."""
    class_operations = add_classes(state, (box.name for box in labels.boxes))
    own_boxes = [mark.box for mark, _ in state.get_marks(image_id) if mark.kind != "removed"]
    marks = _make_marks(state, labels)
    overlaps = find_overlaps([mark.box for mark in marks], own_boxes)
    annotations = state.get_annotations(image_id)
    operations: list[Operation] = [
        AddMark(image_id=image_id, mark=mark)
        for mark, is_overlapped in zip(marks, overlaps, strict=True)
        if not is_overlapped and mark not in annotations.marks
    ]
    if labels.complete and not annotations.done:
        operations.append(SetDone(image_id=image_id, value=True))
    return class_operations + _apply_operations(state, operations)


def replace_labels(state: ProjectState, image_id: str, labels: UserAnnotations) -> None:
    """Replace an image's labels with a later review of them, keeping the prompts that it does not contradict.

    An example becomes the reviewed box on its object. If there is none, it is kept only if the image was not done.
    """
    add_classes(state, (box.name for box in labels.boxes))
    old = state.get_annotations(image_id)
    new_marks = _make_marks(state, labels)
    kept_marks = []
    for mark in old.marks:
        overlaps = find_overlaps([other.box for other in new_marks], [mark.box])
        matches = [other for other, is_overlapped in zip(new_marks, overlaps, strict=True) if is_overlapped]
        matches.sort(key=lambda other: other.box != mark.box)
        label = next((other for other in matches if other.class_id), None)
        if mark.class_id and mark.class_id not in state.class_names:
            kept_marks.append(mark)
        elif mark.kind == "example" and label:
            new_marks.remove(label)
            kept_marks.append(label.model_copy(update={"kind": "example"}))
        elif mark.kind == "example" and labels.complete and not old.done:
            kept_marks.append(mark)
        elif mark.kind == "not" and not label:
            new_marks = [other for other in new_marks if other.box != mark.box]
            kept_marks.append(mark)
    state.annotations[image_id] = ImageAnnotations(marks=(*kept_marks, *new_marks), done=labels.complete)
    if state.annotations[image_id] == ImageAnnotations():
        del state.annotations[image_id]


def _make_marks(state: ProjectState, labels: UserAnnotations) -> list[UserMark]:
    class_ids = {name: class_id for class_id, name in state.class_names.items()}

    def make_record(box: Box) -> dict[str, object]:
        return {"kind": "accepted", "class_id": class_ids[box.name.strip()], "box": box.corners, "crowd": box.crowd}

    records = [*map(make_record, labels.boxes), *({"kind": "removed", "box": corners} for corners in labels.removed)]
    return list(dict.fromkeys(map(UserMark.model_validate, records)))


def _apply_operations(state: ProjectState, operations: list[Operation]) -> list[Operation]:
    for operation in operations:
        operation.apply_to(state)
    return operations
