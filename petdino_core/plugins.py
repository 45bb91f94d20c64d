"""Entry-point plugins: listed from package metadata, imported only when used."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from petdino_core.errors import PetDinoError

type Group = Literal["adaptations", "commands", "datasets", "inputs", "models", "segmenters"]


@cache
def _get_entry_points(group: Group) -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group=f"petdino.{group}"))


def list_names(group: Group) -> list[str]:
    return sorted({entry.name for entry in _get_entry_points(group)})


def load_plugin(group: Group, name: str) -> Any:
    matches = [entry for entry in _get_entry_points(group) if entry.name == name]
    packages = " and ".join(entry.dist.name for entry in matches if entry.dist)
    if not matches:
        raise PetDinoError(f"No plugin {name!r} in petdino.{group}. Installed: {', '.join(list_names(group))}.")
    if len(matches) > 1:
        raise PetDinoError(f"The packages {packages} each provide {name!r} in petdino.{group}; keep only one.")
    try:
        return matches[0].load()
    except Exception as error:
        raise PetDinoError(f"The plugin {name!r} of the package {packages} cannot be loaded: {error!r}") from error
