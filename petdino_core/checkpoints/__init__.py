"""Checkpoints: the model directory format, and conversion from the authors' and transformers' layouts."""

lazy from petdino_core.checkpoints.checkpoint import Checkpoint as Checkpoint
lazy from petdino_core.checkpoints.checkpoint import read_tokenizer as read_tokenizer
lazy from petdino_core.checkpoints.sources import locate as locate
lazy from petdino_core.checkpoints.sources import read_checkpoint as read_checkpoint
