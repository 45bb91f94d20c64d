"""Resolving a DATASET argument to an adapter, a split and its index."""

import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from petdino_core import plugins
from petdino_core.data.adapter import WHOLE, Adapter, get_split_role, match_split
from petdino_core.data.dataset import Dataset
from petdino_core.data.discovery import make_absolute
from petdino_core.data.index import load_index
from petdino_core.data.provenance import ReviewState, find_manifest
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.progress import ProgressTracker, no_progress

logger = logging.getLogger(__name__)


def open_dataset(
    location: str | Path,
    split: str | None = None,
    *,
    default_split: str = "train",
    image_root: Path | None = None,
    quiet: bool = False,
    keep_predictions: bool = False,
    progress: ProgressTracker = no_progress,
) -> Dataset:
    """Open one split of a directory, an annotation file or `ADAPTER:LOCATION`. A single split is always selected.

    `image_root` is searched for images that the annotations do not locate. `Dataset.left_out` is logged unless `quiet`.
    In an export that petdino wrote, images that nobody has reviewed are left out, unless `keep_predictions`.
    """
    adapter_name, adapter = detect_adapter(location)
    if members := adapter.list_members():
        raise PetDinoError(f"{location} is a suite of data sets; give one, such as {next(iter(members.values()))}.")
    splits = tuple(adapter.splits())
    image_root = image_root if adapter.uses_image_root else None
    opener = _SplitOpener(adapter_name, adapter, splits, image_root, quiet, keep_predictions or adapter.is_reviewed)
    selected = _select_split(location, splits, split, default_split)
    if dataset := opener.open_split(selected, progress):
        return dataset
    subject = location if len(splits) == 1 else f"The {selected} split of {location}"
    raise PetDinoError(
        f"{subject} holds only predictions that nobody has reviewed, which are not labels; correct it or, if you "
        f"have checked it, run `petdino accept {shlex.quote(str(location))}`."
    )


def _select_split(location: str | Path, splits: tuple[str, ...], requested: str | None, default: str) -> str:
    if requested is None and len(splits) == 1:
        if get_split_role(splits[0]) not in (None, default):
            logger.warning("%s has only one split, %s, so that is used.", location, splits[0])
        return splits[0]
    if requested is None and default == "val" and "minival" in splits:
        return "minival"  # The paper's split of LVIS.
    if split := match_split(requested or default, splits):
        return split
    hint = "It has no splits" if splits == (WHOLE,) else f"Choose with --split: {', '.join(splits)}"
    raise UsageError(f"{location} has no {requested or default} split. {hint}.")


@dataclass(frozen=True)
class _SplitOpener:
    adapter_name: str
    adapter: Adapter
    splits: tuple[str, ...]
    image_root: Path | None
    quiet: bool
    keep_predictions: bool

    def open_split(self, split: str, progress: ProgressTracker) -> Dataset | None:
        """Return None if it holds only unreviewed predictions."""
        index = load_index(self.adapter, split, self.image_root, progress)
        dataset = Dataset(self.adapter.location.name, self.adapter_name, split, self.splits, index, self.open_split)
        dataset = replace(dataset, is_reviewed=self.adapter.is_reviewed)
        if not self.keep_predictions and (manifest := find_manifest(self.adapter.location)):
            states = manifest.classify_images(dataset)
            dataset = dataset.select_reviewed(
                [row for row, state in enumerate(states) if state != ReviewState.PREDICTED]
            )
            if not dataset:
                return None
        if dataset.left_out and not self.quiet:
            logger.warning("Left out of %s (%s): %s.", dataset.name, split, "; ".join(dataset.left_out))
        return dataset


def detect_adapter(location: str | Path) -> tuple[str, Adapter]:
    """Return the name and an instance of the one adapter that reads `location`."""
    name, colon, suffix = str(location).partition(":")
    path = Path(location).expanduser()
    if colon and len(name) > 1 and not path.exists():
        path = Path(suffix).expanduser()
        adapter = plugins.load_plugin("datasets", name)(make_absolute(path) if path.exists() else path)
        if not (adapter.list_members() or adapter.splits()):
            reason = f"is not in the {name} layout" if path.exists() else "does not exist"
            raise PetDinoError(f"{suffix} {reason}.")
        return name, adapter
    if not path.exists():
        raise PetDinoError(f"{location} does not exist.")

    adapters = _find_matching_adapters(path)
    overruled = {name for adapter in adapters.values() for name in adapter.overrules}
    names = [name for name in adapters if name not in overruled] or list(adapters)
    if len(names) > 1:
        choices = " or ".join(f"{name}:{location}" for name in names)
        raise PetDinoError(f"{location} matches more than one layout; choose {choices}.")
    return names[0], adapters[names[0]]


def _find_matching_adapters(path: Path) -> dict[str, Adapter]:
    """Return the adapters that recognize `path`. Errors from the others are reported only if there is none."""
    adapters = {}
    input_errors: list[str] = []
    plugin_errors: list[str] = []
    for name in plugins.list_names("datasets"):
        adapter = None
        try:
            adapter = plugins.load_plugin("datasets", name)(make_absolute(path))
            if adapter.list_members() or adapter.splits():
                adapters[name] = adapter
        except PetDinoError as error:
            (input_errors if adapter else plugin_errors).append(str(error))
        except Exception as error:
            plugin_errors.append(f"The adapter {name!r} failed: {error!r}.")
    if not adapters:
        message = " ".join([f"{path} is in no known data set layout; `petdino datasets` lists them.", *plugin_errors])
        raise PetDinoError(input_errors[-1] if input_errors else message)
    return adapters
