"""Annotated images and static HTML pages."""

lazy from petdino_core.structures.drawing import PALETTE as PALETTE
lazy from petdino_core.structures.drawing import downscale_image as downscale_image
lazy from petdino_core.structures.drawing import draw_boxes as draw_boxes
lazy from petdino_core.structures.drawing import draw_legend as draw_legend
lazy from petdino_core.structures.drawing import get_label_color as get_label_color
lazy from petdino_core.visualization.dataset_preview import write_dataset_preview as write_dataset_preview
