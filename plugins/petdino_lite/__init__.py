"""lite: example boxes on two small frozen networks, for a first try and for modest machines."""

from petdino_lite.detector import Encoding, Lite, compute_tokens, load, load_dinov2
from petdino_lite.networks import Dinov2
from petdino_lite.template_matching import TOKEN_WIDTH

__all__ = ["TOKEN_WIDTH", "Dinov2", "Encoding", "Lite", "compute_tokens", "load", "load_dinov2"]
