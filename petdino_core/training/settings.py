"""The training loop's settings, and their parsing from TOML files and KEY=VALUE overrides."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from petdino_core.errors import UsageError

type Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                matches = difflib.get_close_matches(key, cls.model_fields, n=1)
                raise ValueError(f"there is no field {key!r}" + (f"; did you mean {matches[0]!r}?" if matches else ""))
        return values


class Settings(Section):
    """The defaults are the paper's."""

    seed: NonNegativeInt = 0
    """Determines the data order, all random numbers and the initialization of new weights."""
    epochs: PositiveFloat = 12
    """Passes over the data."""
    steps: PositiveInt | None = None
    """The number of optimizer steps; if set, it replaces `epochs`."""
    batch: PositiveInt = 32
    """Images in an optimizer step, on any number of devices."""
    images_per_device: PositiveInt = 4
    """The maximum number of images in one forward pass; gradients accumulate up to `batch`."""
    rate: PositiveFloat = 1e-4
    """AdamW's learning rate."""
    weight_decay: NonNegativeFloat = 1e-4
    """AdamW's weight decay."""
    warmup_steps: NonNegativeInt = 1000
    """The learning rate rises linearly from a tenth of `rate` over this many steps."""
    decay_at: tuple[Fraction, ...] = (8 / 12, 11 / 12)
    """The learning rate is divided by 10 at each of these fractions of the run."""
    clip_norm: PositiveFloat = 0.1
    """The gradient norm is clipped to this value."""
    validations: NonNegativeInt = 12
    """The number of validations, evenly spaced, with the last at the final step."""
    checkpoint_minutes: NonNegativeFloat = 10
    """The interval between checkpoints."""
    trackers: tuple[str, ...] = ("tensorboard",)
    """Experiment trackers that Accelerate supports, such as `wandb`."""

    resumable_fields: ClassVar[set[str]] = {"validations", "checkpoint_minutes", "trackers"}
    """The fields that do not affect the weights, and so may differ when a run is resumed."""

    def get_identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=self.resumable_fields)

    def replace_fields(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


def read_settings[S: Settings](
    settings_type: type[S],
    source: str | Path,
    recipe_directory: Path,
    overrides: Mapping[str, Any] | Sequence[str],
    replacements: Mapping[str, dict[str, Any]] = {},
) -> S:
    """Read a TOML file, or the recipe named `source` in `recipe_directory`. Overrides may be KEY=VALUE strings.

    `replacements` gives, by name, the values to use instead of a built-in recipe's, also where it is a `base`.
    """
    values = _read_recipe(str(source), Path(), recipe_directory, replacements, ())
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        for part in reversed(key.split(".")):
            value = {part: value}
        values = _merge_tables(values, value)
    try:
        return settings_type.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        prefix = ".".join(map(str, details["loc"])) + ": " if details["loc"] else ""
        raise UsageError(f"Recipe {source}: {prefix}{details['msg'].removeprefix('Value error, ')}") from error


def _read_recipe(
    source: str,
    parent: Path,
    recipe_directory: Path,
    replacements: Mapping[str, dict[str, Any]],
    visited: tuple[Path, ...],
) -> dict[str, Any]:
    """Return a recipe's values merged over those of its `base`. A relative `source` is resolved in `parent`."""
    if source in replacements:
        return replacements[source]
    names = sorted(path.stem for path in recipe_directory.glob("*.toml"))
    path = (recipe_directory / f"{source}.toml" if source in names else parent / source).resolve()
    if not path.is_file():
        raise UsageError(f"No recipe {source!r}: give a TOML file, or one of {', '.join(names)}.")
    if path in visited:
        raise UsageError(f"The recipe {path} is its own base.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"The recipe {path} is not TOML in UTF-8: {error}") from error
    if "base" not in values:
        return values
    base_values = _read_recipe(str(values.pop("base")), path.parent, recipe_directory, replacements, (*visited, path))
    return _merge_tables(base_values, values)


def _parse_override(text: str) -> tuple[str, Any]:
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise UsageError(f"--set takes KEY=VALUE, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value  # An unquoted string.


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    nested_keys = [key for key in overrides if isinstance(overrides[key], dict) and isinstance(base.get(key), dict)]
    return base | overrides | {key: _merge_tables(base[key], overrides[key]) for key in nested_keys}
