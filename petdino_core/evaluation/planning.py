"""Opens and validates the inputs of an evaluation before any model is loaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from petdino_core.bank import Bank
from petdino_core.data import Dataset, detect_adapter, open_dataset
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.evaluation.scorers import load_lvis
from petdino_core.evaluation.scoring import MAX_DETECTIONS
from petdino_core.inference.postprocessing import TOP_K
from petdino_core.progress import ProgressTracker, no_progress

PROTOCOLS = ("visual-g", "visual-i", "text")
DEFAULT_SHOTS = 16
_LIST_NAME_ALIASES = {"AerialMaritimeDrone_large": "AerialMaritimeDrone", "EgoHands_generic": "EgoHands"}
"""The ODinW members whose example lists the authors published under another name."""


@dataclass(frozen=True, eq=False)
class Job:
    """One split, with Visual-G's bank or the examples to extract it from."""

    dataset: Dataset
    bank: Bank | None = None
    examples: Dataset | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    protocol: str
    seed: int
    shots: int
    max_detections: int
    jobs: Mapping[str, Job]
    suite: str | None
    """The name of the suite, if the jobs are its datasets."""
    scores_example_images: bool = False
    """Whether Visual-G also scores the images that its prompts come from."""

    @property
    def top_k(self) -> int:
        """The number of (query, class) pairs kept for each image and chunk of classes."""
        return max(TOP_K, self.max_detections)


def make_plan(
    dataset: Dataset | str | Path,
    protocol: str,
    *,
    split: str | None = None,
    bank: Bank | str | Path | None = None,
    prompts_from: Dataset | str | Path | None = None,
    seed: int = 0,
    shots: int = DEFAULT_SHOTS,
    max_detections: int = MAX_DETECTIONS,
    progress: ProgressTracker = no_progress,
) -> Plan:
    """Open everything that an evaluation needs. The options are those of `petdino eval`."""
    if protocol not in PROTOCOLS:
        raise UsageError(f"Unknown protocol {protocol!r}; choose {', '.join(PROTOCOLS)}.")
    if bank is not None and prompts_from is not None:
        raise UsageError("Give --bank or --prompts-from, not both.")
    if protocol != "visual-g" and (bank is not None or prompts_from is not None):
        raise UsageError(f"--bank and --prompts-from require --protocol visual-g, not {protocol}.")
    if min(shots, max_detections) < 1:
        raise UsageError(f"--shots ({shots}) and --max-detections ({max_detections}) must be at least 1.")

    def make_job(location: Dataset | str | Path, source: Dataset | str | Path | None) -> Job:
        if not isinstance(location, Dataset):
            location = open_dataset(location, split, default_split="val", progress=progress)
        if not location.box_counts.any():
            raise PetDinoError(f"{location.name} ({location.split}) has no boxes to score against.")
        if location.federated:
            load_lvis()
        if bank is not None:
            return Job(location, bank=bank if isinstance(bank, Bank) else Bank.load(bank))
        return Job(location, examples=_open_examples(location, source, progress) if protocol == "visual-g" else None)

    if not isinstance(dataset, Dataset):
        name, adapter = detect_adapter(dataset)
        if members := adapter.list_members():
            if bank is not None or isinstance(prompts_from, Dataset):
                raise UsageError("A suite needs prompts for each dataset; set --prompts-from to a directory of lists.")
            jobs = {key: make_job(f"{name}:{path}", _find_list(key, prompts_from)) for key, path in members.items()}
            return Plan(protocol, seed, shots, max_detections, jobs, name)
    job = make_job(dataset, prompts_from)
    return Plan(protocol, seed, shots, max_detections, {job.dataset.name: job}, None)


def _open_examples(dataset: Dataset, source: Dataset | str | Path | None, progress: ProgressTracker) -> Dataset:
    if isinstance(source, str | Path):
        source = open_dataset(source, image_root=dataset[0].path.parent.parent, progress=progress)
    elif source is None and (source := dataset.open_split("train", progress)) is None:
        raise UsageError(f"{dataset.name} has no training split to take prompts from; give --bank or --prompts-from.")
    return source


def _find_list(name: str, directory: str | Path | None) -> Path | None:
    """Find the authors' example list NAME_train_odvg_16.json, ignoring case and punctuation."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    if directory is None:
        return None
    for list_name in (name, _LIST_NAME_ALIASES.get(name, name)):
        for file in Path(directory).glob("*_train_odvg_*.json"):
            if normalize_name(file.name.rpartition("_train_odvg_")[0]) == normalize_name(list_name):
                return file
    raise PetDinoError(f"{directory} has no {name}_train_odvg_16.json.")
