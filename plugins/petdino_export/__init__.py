"""Exports PET-DINO to ONNX, and runs such an export as a model on OpenVINO."""

lazy from petdino_export.detector import load as load
lazy from petdino_export.exporting import export_model as export_model
lazy from petdino_export.exporting import export_prompts as export_prompts
