"""AgentDet: four agents share a blackboard and a knowledge base, and a fine-tuned language model generates boxes."""

from importlib.util import find_spec
from pathlib import Path

from petdino_core.errors import PetDinoError, UsageError
lazy from petdino_agentdet.detector import AgentDet
lazy from petdino_agentdet.model_directory import ModelDirectory
lazy from petdino_core.detector import Detector
lazy from petdino_core.runtime import Runtime


def require_extra() -> None:
    """Call this before using any lazy import of the plugin, since those need the extra's packages."""
    if not (find_spec("peft") and find_spec("skimage")):
        raise PetDinoError('AgentDet needs its extra; in petdino\'s source directory, run: pip install ".[agentdet]"')


def load(source: Path | None, runtime: Runtime) -> Detector:
    require_extra()
    if source is None:
        raise UsageError("AgentDet has no published weights; give --model a directory from `petdino agentdet train`.")
    return AgentDet(ModelDirectory.load(source), runtime)
