"""A trained model's directory: config.json, only the trained weights, and a copy of the knowledge base."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from petdino_agentdet.knowledge_base import KnowledgeBase
from petdino_agentdet.recipe import RECIPE_DIRECTORY, InferenceSettings, NetworkSettings, Recipe
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.files import check_format_version, write_atomically
from petdino_core.training import read_settings

PLUGIN_NAME = "agentdet"
FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
KNOWLEDGE_BASE_FILE = "knowledge.safetensors"


@dataclass(frozen=True, eq=False)
class ModelDirectory:
    network_settings: NetworkSettings
    inference_settings: InferenceSettings
    weights: dict[str, Tensor]
    knowledge_base: KnowledgeBase

    @classmethod
    def load(cls, path: Path) -> ModelDirectory:
        try:
            config = json.loads((path / CONFIG_FILE).read_bytes())
            if config["plugin"] != PLUGIN_NAME:
                raise UsageError(f"{path} holds a model of the plugin {config['plugin']}, not of AgentDet.")
            check_format_version(path, config["format_version"], FORMAT_VERSION)
            return cls(
                NetworkSettings(**config["parts"]),
                InferenceSettings(**config["inference"]),
                load_file(path / WEIGHTS_FILE),
                KnowledgeBase.load(path / KNOWLEDGE_BASE_FILE),
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            reason = " ".join(str(error).splitlines()[:3])
            raise PetDinoError(f"{path} is not a complete AgentDet model: {reason}") from error

    def save(self, path: Path) -> None:
        """The config is written last, because it marks the directory as a complete model."""
        self.knowledge_base.save(path / KNOWLEDGE_BASE_FILE)
        with write_atomically(path / WEIGHTS_FILE) as temporary_path:
            temporary_path.write_bytes(save(self.weights))
        config = {
            "plugin": PLUGIN_NAME,
            "format_version": FORMAT_VERSION,
            "parts": self.network_settings.model_dump(),
            "inference": self.inference_settings.model_dump(),
        }
        with write_atomically(path / CONFIG_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(config, indent=2) + "\n")

    def override_settings(self, overrides: Sequence[str]) -> ModelDirectory:
        """Return a copy with KEY=VALUE `overrides` applied to the inference settings."""
        assignments = [f"inference.{key}={json.dumps(value)}" for key, value in self.inference_settings]
        assignments += [f"inference.{override.removeprefix('inference.')}" for override in overrides]
        recipe = read_settings(Recipe, "paper", RECIPE_DIRECTORY, assignments)
        return replace(self, inference_settings=recipe.inference)

    def replace_knowledge_base(self, knowledge_base: KnowledgeBase) -> ModelDirectory:
        """Return a copy with `knowledge_base`, which must use the same encoders."""
        for field in ("dino", "clip"):
            expected = getattr(self.knowledge_base.header, field)
            actual = getattr(knowledge_base.header, field)
            if actual != expected:
                raise UsageError(
                    f"The model was trained with {field} = {expected}, but --kb has {actual}; "
                    "build the knowledge base with the same encoders."
                )
        return replace(self, knowledge_base=knowledge_base)

    def compute_fingerprint(self) -> str:
        """Hash everything that affects the detections."""
        settings = self.network_settings.model_dump_json() + self.inference_settings.model_dump_json(exclude={"order"})
        return hashlib.sha256((settings + self.knowledge_base.fingerprint).encode() + save(self.weights)).hexdigest()
