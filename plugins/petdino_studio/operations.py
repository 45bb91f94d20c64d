"""Edits to the project. Each changes only what it names, so the edits of several tabs merge in their order of arrival.

Every operation is idempotent, so a page may resend it. `static/operations.js` previews and inverts them.
"""

from itertools import count
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from petdino_core.errors import PetDinoError
from petdino_studio.project_state import (
    ClassDefinition,
    ClassName,
    ClassStatus,
    Key,
    ProjectState,
    Threshold,
    UserMark,
)


class AddClass(BaseModel):
    """If another class has this name, `class_id` becomes its alias."""

    type: Literal["add_class"] = "add_class"
    class_id: str
    name: ClassName

    def apply_to(self, state: ProjectState) -> None:
        namesake_id = next((class_id for class_id, name in state.class_names.items() if name == self.name), None)
        if any(self.class_id in (item.id, *item.aliases) for item in state.classes):
            _update_class(state, self.class_id, status="active")
        elif namesake_id:
            _update_class(state, namesake_id, aliases=(*_get_class(state, namesake_id).aliases, self.class_id))
        else:
            state.classes.append(ClassDefinition(id=self.class_id, name=self.name))


class DiscardClass(BaseModel):
    """The inverse of `AddClass`. A class that another tab also created, or that has marks, is kept."""

    type: Literal["discard_class"] = "discard_class"
    class_id: str

    def apply_to(self, state: ProjectState) -> None:
        definition = _get_class(state, self.class_id)
        marks = (mark for annotations in state.annotations.values() for mark in annotations.marks)
        if not definition.aliases and not any(mark.class_id == definition.id for mark in marks):
            _update_class(state, definition.id, status="discarded")


class RenameClass(BaseModel):
    type: Literal["rename_class"] = "rename_class"
    class_id: str
    value: ClassName

    def apply_to(self, state: ProjectState) -> None:
        _update_class(state, self.class_id, name=self.value)


class SetClassStatus(BaseModel):
    type: Literal["set_class_status"] = "set_class_status"
    class_id: str
    value: ClassStatus

    def apply_to(self, state: ProjectState) -> None:
        _update_class(state, self.class_id, status=self.value)


class SetThreshold(BaseModel):
    type: Literal["set_threshold"] = "set_threshold"
    class_id: str
    value: Threshold | None
    previous: Threshold | None = None
    """The value that the page's undo restores."""

    def apply_to(self, state: ProjectState) -> None:
        _update_class(state, self.class_id, threshold=self.value)


class SetBank(BaseModel):
    type: Literal["set_bank"] = "set_bank"
    value: Key | None
    previous: Key | None = None

    def apply_to(self, state: ProjectState) -> None:
        state.bank_key = self.value


class SetDone(BaseModel):
    type: Literal["set_done"] = "set_done"
    image_id: Key
    value: bool
    previous: bool = False

    def apply_to(self, state: ProjectState) -> None:
        _update_annotations(state, self.image_id, done=self.value)


class AddMark(BaseModel):
    """If another tab has removed the mark's class, it is restored."""

    type: Literal["add_mark"] = "add_mark"
    image_id: Key
    mark: UserMark

    def apply_to(self, state: ProjectState) -> None:
        mark = _resolve_alias(state, self.mark)
        if mark.class_id and mark.class_id not in state.class_names:
            _update_class(state, mark.class_id, status="active")
        marks = state.get_annotations(self.image_id).marks
        if mark not in marks:
            _update_annotations(state, self.image_id, marks=(*marks, mark))


class RemoveMark(BaseModel):
    type: Literal["remove_mark"] = "remove_mark"
    image_id: Key
    mark: UserMark

    def apply_to(self, state: ProjectState) -> None:
        mark = _resolve_alias(state, self.mark)
        marks = state.get_annotations(self.image_id).marks
        _update_annotations(state, self.image_id, marks=tuple(other for other in marks if other != mark))


type Operation = Annotated[
    AddClass | DiscardClass | RenameClass | SetClassStatus | SetThreshold | SetBank | SetDone | AddMark | RemoveMark,
    Field(discriminator="type"),
]


def _get_class(state: ProjectState, class_id: str) -> ClassDefinition:
    for definition in state.classes:
        if class_id in (definition.id, *definition.aliases):
            return definition
    raise PetDinoError(f"No class has the id {class_id!r}; reload the page.")


def _resolve_alias(state: ProjectState, mark: UserMark) -> UserMark:
    definition = next((item for item in state.classes if mark.class_id in item.aliases), None)
    return mark.model_copy(update={"class_id": definition.id}) if definition else mark


def _update_class(state: ProjectState, class_id: str, **changes: object) -> None:
    """An active class whose name is taken receives a suffix, as in `jar (2)`."""
    old = _get_class(state, class_id)
    new = old.model_copy(update=changes)
    taken_names = {name for other_id, name in state.class_names.items() if other_id != old.id}
    if new.status == "active" and new.name in taken_names:
        names = (f"{new.name} ({number})" for number in count(2))
        new = new.model_copy(update={"name": next(name for name in names if name not in taken_names)})
    state.classes[state.classes.index(old)] = new


def _update_annotations(state: ProjectState, image_id: str, **changes: object) -> None:
    annotations = state.get_annotations(image_id).model_copy(update=changes)
    state.annotations[image_id] = annotations
    if not annotations.marks and not annotations.done:
        del state.annotations[image_id]
