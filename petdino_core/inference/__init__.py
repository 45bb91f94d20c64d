"""Batched inference on any `Predictor`: the pipeline, its result store, tiling and post-processing."""

lazy from petdino_core.inference.adaptation import AdaptationMethod as AdaptationMethod
lazy from petdino_core.inference.adaptation import LabelledView as LabelledView
lazy from petdino_core.inference.adaptation import Refiner as Refiner
lazy from petdino_core.inference.adaptation import ScoredBoxes as ScoredBoxes
lazy from petdino_core.inference.detection import detect_batch as detect_batch
lazy from petdino_core.inference.image_handle import ImageHandle as ImageHandle
lazy from petdino_core.inference.image_handle import View as View
lazy from petdino_core.inference.image_handle import encode_in_batches as encode_in_batches
lazy from petdino_core.inference.image_list import PromptProcessor as PromptProcessor
lazy from petdino_core.inference.interface import CandidateBatch as CandidateBatch
lazy from petdino_core.inference.interface import Predictor as Predictor
lazy from petdino_core.inference.interface import PromptKind as PromptKind
lazy from petdino_core.inference.interface import VisualPredictor as VisualPredictor
lazy from petdino_core.inference.pipeline import Completed as Completed
lazy from petdino_core.inference.pipeline import Processor as Processor
lazy from petdino_core.inference.pipeline import Skipped as Skipped
lazy from petdino_core.inference.pipeline import run_pipeline as run_pipeline
lazy from petdino_core.inference.prompts import Prompts as Prompts
lazy from petdino_core.inference.store import Database as Database
lazy from petdino_core.inference.store import ResultStore as ResultStore
lazy from petdino_core.inference.store import Table as Table
lazy from petdino_core.inference.store import share_tables as share_tables
lazy from petdino_core.inference.tiling import check_tile_size as check_tile_size
lazy from petdino_core.inference.tiling import choose_tile_size as choose_tile_size
lazy from petdino_core.inference.tiling import get_nms_thresholds as get_nms_thresholds
