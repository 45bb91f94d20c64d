"""Building a bank from examples: sampling, embedding, fitting and calibration."""

lazy from petdino_core.extraction.embedding import EmbeddingProcessor as EmbeddingProcessor
lazy from petdino_core.extraction.example import Example as Example
