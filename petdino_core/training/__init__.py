"""Training: one loop, which runs any `Task`, and PET-DINO's recipes and task."""

lazy from petdino_core.training.accelerator import start_accelerator as start_accelerator
lazy from petdino_core.training.image_scan import scan_images as scan_images
lazy from petdino_core.training.loop import StepReport as StepReport
lazy from petdino_core.training.loop import TrainingResult as TrainingResult
lazy from petdino_core.training.loop import fit as fit
lazy from petdino_core.training.run_directory import RunDirectory as RunDirectory
lazy from petdino_core.training.schedule import MicroBatchIndices as MicroBatchIndices
lazy from petdino_core.training.schedule import Schedule as Schedule
lazy from petdino_core.training.settings import Section as Section
lazy from petdino_core.training.settings import Settings as Settings
lazy from petdino_core.training.settings import read_settings as read_settings
lazy from petdino_core.training.task import Batch as Batch
lazy from petdino_core.training.task import Task as Task
lazy from petdino_core.training.trainer import Trainer as Trainer
lazy from petdino_core.training.trainer import train as train
