"""Detection over many images: resumable runs, their exports and their report."""

lazy from petdino_core.labelling.exports import FORMATS as FORMATS
lazy from petdino_core.labelling.finished_run import FinishedRun as FinishedRun
lazy from petdino_core.labelling.finished_run import export_images as export_images
lazy from petdino_core.labelling.finished_run import is_run_directory as is_run_directory
lazy from petdino_core.labelling.finished_run import read_run as read_run
lazy from petdino_core.labelling.importing import accept_labels as accept_labels
lazy from petdino_core.labelling.importing import read_own_labels as read_own_labels
lazy from petdino_core.labelling.inputs import Inputs as Inputs
lazy from petdino_core.labelling.inputs import find_images as find_images
lazy from petdino_core.labelling.label_store import LabelStore as LabelStore
lazy from petdino_core.labelling.label_store import ReviewedImage as ReviewedImage
lazy from petdino_core.labelling.report import Summary as Summary
lazy from petdino_core.labelling.results import BORDERLINE_ODDS_RATIO as BORDERLINE_ODDS_RATIO
lazy from petdino_core.labelling.results import ImageResult as ImageResult
lazy from petdino_core.labelling.results import make_records as make_records
lazy from petdino_core.labelling.run import DetectionRun as DetectionRun
lazy from petdino_core.labelling.run import detect_folder as detect_folder
lazy from petdino_core.labelling.run import detect_to_stream as detect_to_stream
lazy from petdino_core.labelling.user_annotations import Box as Box
lazy from petdino_core.labelling.user_annotations import UserAnnotations as UserAnnotations
