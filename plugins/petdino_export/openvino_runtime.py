"""Runs the graphs of an export on OpenVINO. No other module may import OpenVINO."""

import os
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path

lazy import openvino
lazy import torch

from petdino_core import PetDinoError

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Otherwise importing openvino posts to Google Analytics.

_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32"}
"""OpenVINO's default on some CPUs is 16 bits, which is too coarse for the coordinates in the graphs."""


def require_extra(*module_names: str) -> None:
    if not all(map(find_spec, module_names)):
        raise PetDinoError('The export extra is not installed; in petdino\'s checkout, run: pip install ".[export]"')


@cache
def _get_core() -> openvino.Core:
    """Destroying a core unloads OpenVINO's plugins, so one lives as long as the process."""
    return openvino.Core()


class GraphRunner:
    """Compiles each graph on first use. Threads may share it."""

    def __init__(self, directory: Path) -> None:
        require_extra("openvino")
        self._directory = directory.absolute()
        self._compiled_models: dict[str, openvino.CompiledModel] = {}
        self._compilation_lock = threading.Lock()

    def run_graph(self, name: str, **inputs: torch.Tensor) -> list[torch.Tensor]:
        """Return the outputs of the graph `name`, in order."""
        request = self.compile_graph(name).create_infer_request()
        arrays = {key: tensor.detach().contiguous().numpy() for key, tensor in inputs.items()}
        return [torch.from_numpy(array) for array in request.infer(arrays, share_inputs=True).to_tuple()]

    def compile_graph(self, name: str) -> openvino.CompiledModel:
        with self._compilation_lock:
            if name not in self._compiled_models:
                path = self._directory / f"{name}.onnx"
                try:
                    self._compiled_models[name] = _get_core().compile_model(path, "CPU", _PROPERTIES)
                except RuntimeError as error:
                    reason = str(error).strip().rpartition("\n")[2]
                    raise PetDinoError(f"OpenVINO cannot load {path} ({reason}); export the model again.") from error
            return self._compiled_models[name]
