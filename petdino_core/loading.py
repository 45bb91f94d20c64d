"""Resolves the value of `--model` to a detector."""

from pathlib import Path

from petdino_core import plugins
from petdino_core.checkpoints import sources
from petdino_core.detector import Detector
from petdino_core.errors import PetDinoError
from petdino_core.runtime import Runtime

_INT8_PLUGINS = ("pet-dino", "swin-t")


def load(
    model: str | Path = "swin-t",
    device: str | None = None,
    precision: str = "auto",
    *,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Detector:
    """Load a plugin's model by name, a checkpoint file, a model directory or a Hub id. See `Runtime` for the rest."""
    try:
        path = None if model in plugins.list_names("models") else sources.locate(str(model))
        plugin_name = str(model) if path is None else sources.get_plugin_name(path)
        runtime = Runtime.choose(device, precision, batch_size, workers, supports_int8=plugin_name in _INT8_PLUGINS)
        detector = plugins.load_plugin("models", plugin_name)(path, runtime)
    except sources.ModelUnavailableError as error:  # `train` needs a checkpoint, so only `load` suggests lite.
        advice = "For example boxes only, --model lite also works after one 250 MB download from the Hub."
        raise PetDinoError(f"{error} {advice}") from error
    detector.name = str(model)
    return detector
