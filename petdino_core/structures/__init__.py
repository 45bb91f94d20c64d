"""Value types and box arithmetic, independent of any model."""

lazy from petdino_core.structures.boxes import apply_nms as apply_nms
lazy from petdino_core.structures.boxes import clip_boxes as clip_boxes
lazy from petdino_core.structures.boxes import compute_area as compute_area
lazy from petdino_core.structures.boxes import compute_intersection as compute_intersection
lazy from petdino_core.structures.boxes import compute_iou as compute_iou
lazy from petdino_core.structures.boxes import convert_to_cxcywh as convert_to_cxcywh
lazy from petdino_core.structures.boxes import convert_to_xyxy as convert_to_xyxy
lazy from petdino_core.structures.detections import Detections as Detections
lazy from petdino_core.structures.estimate import Estimate as Estimate
lazy from petdino_core.structures.marks import Mark as Mark
lazy from petdino_core.structures.marks import make_marks as make_marks
lazy from petdino_core.structures.marks import validate_mark as validate_mark
lazy from petdino_core.structures.masks import Mask as Mask
lazy from petdino_core.structures.phrases import clean_class_name as clean_class_name
lazy from petdino_core.structures.phrases import make_distinct_phrases as make_distinct_phrases
lazy from petdino_core.structures.tensor_table import TensorTable as TensorTable
