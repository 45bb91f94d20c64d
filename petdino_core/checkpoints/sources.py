"""Resolves `--model` to a local checkpoint, and selects the reader for its layout."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from petdino_core import hub
from petdino_core.checkpoints.checkpoint import PLUGIN, Checkpoint
from petdino_core.errors import PetDinoError
from petdino_core.files import get_cache_directory
lazy from petdino_core.checkpoints import authors, transformers

PUBLISHED = "swin-t"
PUBLISHED_REPOSITORY = "fuweifu/PET-DINO"
PUBLISHED_FILE = "pet_dino_swin-t_8xb4_12e_obj365.pth"

logger = logging.getLogger(__name__)


class ModelUnavailableError(PetDinoError):
    """The checkpoint does not exist or cannot be downloaded."""


def locate(model: str) -> Path:
    """Return the checkpoint file or model directory for `model`, downloading it if necessary."""
    if model == PUBLISHED:
        with _suggest_local_checkpoint():
            return _download_published_model()
    if (path := Path(model).expanduser()).exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or path.suffix == ".pth" or path.parent.is_dir():
        raise ModelUnavailableError(
            f"No checkpoint {model!r}: expected {PUBLISHED}, a .pth file, a model directory or a Hub id."
        )
    with _suggest_local_checkpoint():
        get_plugin_name(
            hub.download_file(model, "config.json").parent
        )  # Reject an unsupported model before its weights.
        return hub.download_model(model)


def get_plugin_name(path: Path) -> str:
    """Return the name of the model plugin that loads `path`."""
    return PLUGIN if path.is_file() else _get_plugin_name(path, _read_config(path))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a `.pth` file, one of our model directories, or a directory that transformers saved."""
    if path.is_file():
        if path.suffix in (".safetensors", ".json"):
            raise PetDinoError(f"{path} is not a complete model; if it belongs to one, pass the model directory.")
        return authors.read_pth_file(path)
    config_json = _read_config(path)
    if (plugin := _get_plugin_name(path, config_json)) != PLUGIN:
        raise PetDinoError(f"{path} is not a PET-DINO model: its config.json has plugin={plugin!r}.")
    if "plugin" in config_json:
        return Checkpoint.load(path, config_json)
    return transformers.read_model(path, config_json)


def _get_plugin_name(directory: Path, config_json: dict[str, Any]) -> str:
    if "plugin" in config_json:
        return str(config_json["plugin"])
    if (model_type := config_json.get("model_type")) != transformers.MODEL_TYPE:
        raise PetDinoError(
            f"{directory} has model_type={model_type!r}; expected {transformers.MODEL_TYPE!r} or a petdino model."
        )
    return PLUGIN


def _read_config(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / "config.json").read_bytes()))
    except FileNotFoundError as error:
        raise PetDinoError(f"{directory} is not a model directory: it has no config.json.") from error
    except (ValueError, TypeError) as error:
        raise PetDinoError(f"{directory / 'config.json'} is not a JSON object: {error}") from error


def _download_published_model() -> Path:
    directory = get_cache_directory() / "models" / PUBLISHED
    if not (directory / "config.json").exists():
        try:
            path = hub.download_file(PUBLISHED_REPOSITORY, PUBLISHED_FILE)
        except hub.HubFileNotFoundError:
            # PUBLISHED_FILE is unverified, so accept the repository's only Swin-T checkpoint under any name.
            files = [name for name in hub.list_files(PUBLISHED_REPOSITORY) if re.search(r"(?i)swin.?t.*\.pth$", name)]
            if len(files) != 1:
                raise
            path = hub.download_file(PUBLISHED_REPOSITORY, files[0])
        logger.info("Converting the published weights into %s for later runs", directory)
        checkpoint = authors.read_pth_file(path)
        checkpoint.build_network()  # Validates the tensors before they are cached.
        replace(checkpoint, origin=f"{PUBLISHED_REPOSITORY}, {path.name} (Apache-2.0)").save(directory)
    return directory


@contextmanager
def _suggest_local_checkpoint() -> Iterator[None]:
    try:
        yield
    except hub.HubError as error:
        raise ModelUnavailableError(f"{error} Pass a local checkpoint with --model PATH.") from error
