"""The default adaptation of a bank: small heads on DINOv2's tokens, trained on the examples, for any model."""

from petdino_adaptation.method import DenseAdaptation

__all__ = ["DenseAdaptation"]
