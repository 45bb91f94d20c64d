"""Detect objects from their names or from example boxes.

Every package re-exports its public names lazily, so importing one does not import torch.
"""

lazy from petdino_core.bank import Bank as Bank
lazy from petdino_core.data import open_dataset as open_dataset
lazy from petdino_core.detector import Detector as Detector
lazy from petdino_core.detector import Promptable as Promptable
lazy from petdino_core.errors import PetDinoError as PetDinoError
lazy from petdino_core.evaluation import evaluate as evaluate
lazy from petdino_core.extraction import Example as Example
lazy from petdino_core.inference import Prompts as Prompts
lazy from petdino_core.labelling import detect_folder as detect_folder
lazy from petdino_core.loading import load as load
lazy from petdino_core.structures import Detections as Detections
lazy from petdino_core.structures import Mark as Mark
lazy from petdino_core.training import train as train
