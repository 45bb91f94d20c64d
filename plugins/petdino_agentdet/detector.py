"""AgentDet's implementation of `Detector`."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from petdino_agentdet.agents import FrozenEncoders, Pinner, Scout
from petdino_agentdet.blackboard import Blackboard, ImageFeatures, References
from petdino_agentdet.box_tokens import ParseFailure
from petdino_agentdet.judge import Judge
from petdino_agentdet.model_directory import ModelDirectory
from petdino_agentdet.network import JudgeNetwork
from petdino_core.detector import Candidates, Detector
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.runtime import Runtime

logger = logging.getLogger(__name__)

_MAX_LISTED_NAMES = 8


class AgentDet(Detector):
    name = "agentdet"
    prompt_kinds = frozenset({"text"})
    threshold = 0.3

    def __init__(self, model: ModelDirectory, runtime: Runtime) -> None:
        self.runtime = runtime
        self.fingerprint = model.compute_fingerprint()
        self.settings = model.inference_settings
        self.knowledge_base = model.knowledge_base
        network_settings = model.network_settings
        encoders = FrozenEncoders.load(self.knowledge_base.header, runtime)
        encoder = encoders.load_judge_encoder(network_settings.vision, network_settings.side, runtime)
        network = JudgeNetwork(network_settings, encoder.width, self.knowledge_base, runtime).eval()
        if _get_shapes(network.get_trainable_weights()) != _get_shapes(model.weights):
            raise PetDinoError(
                f"The trained weights do not fit parts.language = {network_settings.language} and "
                f"parts.vision = {network_settings.vision}; restore the models that were used in training."
            )
        network.load_state_dict(model.weights, strict=False)
        network.merge_adapters()
        self.scout = Scout(self.knowledge_base, encoders, self.settings.scout_threshold)
        self.pinner = Pinner(self.knowledge_base, encoders)
        self.judge = Judge(network, encoder, self.settings, runtime)
        self._reported_names: set[str] = set()

    def encode(self, image: Image.Image) -> ImageFeatures:
        return ImageFeatures(image)

    def predict(self, encoded: ImageFeatures, prompts: Sequence[str] | Tensor) -> Iterator[Candidates]:
        if isinstance(prompts, Tensor):
            raise UsageError("AgentDet takes names; give it example boxes through `petdino agentdet build-kb`.")
        blackboard = Blackboard(encoded, sorted({str(name) for name in prompts if name.strip()}))
        if not blackboard.names:
            return
        self._warn_about_unknown_names(blackboard.names)
        pinner = self.pinner if self.settings.references else _skip_references
        blackboard.run_agents(self.settings.order, cues=self.scout, references=pinner, detections=self.judge)
        detections = blackboard.detections.result()
        for label, name in enumerate(prompts):
            if name in detections:
                # Pad to the maximum, so that only an image that reaches it counts as crowded and is tiled.
                rows = F.pad(detections[name], (0, 0, 0, self.settings.max_box_count - len(detections[name])))
                yield Candidates(rows[:, :4] * torch.tensor(encoded.image.size * 2), rows[:, 4:], torch.tensor([label]))

    def remarks(self) -> list[str]:
        counts = self.judge.box_counts
        if not any(counts[failure] for failure in ParseFailure):
            return []
        dropped = " and ".join(f"{counts[failure]:,} {failure}" for failure in ParseFailure)
        return [f"The Judge generated {counts['generated']:,} boxes, refinements included. Dropped: {dropped}."]

    def _warn_about_unknown_names(self, names: Sequence[str]) -> None:
        unknown_names = [
            name for name in names if name not in self._reported_names and self.knowledge_base.get_label(name) is None
        ]
        self._reported_names.update(unknown_names)
        if unknown_names and not self.scout.encoders.clip:
            listed_names = ", ".join(unknown_names[:_MAX_LISTED_NAMES])
            if len(unknown_names) > _MAX_LISTED_NAMES:
                listed_names += " and more"
            logger.warning("The knowledge base has no example of %s, so the Judge gets only the name.", listed_names)


def _get_shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _skip_references(blackboard: Blackboard) -> dict[str, References]:
    return {}
