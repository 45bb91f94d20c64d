"""The defaults of --model and --threshold that depend on the prompts."""

import logging
from collections.abc import Mapping, Sequence

from petdino_cli.options import DEFAULT_MODEL
lazy from petdino_core import Bank

logger = logging.getLogger(__name__)


def choose_model(model: str, bank: Bank | None) -> str:
    """Return `model` if it is given, and otherwise the bank's or the default."""
    if bank and not model:
        logger.info("Using the bank's model, %s.", bank.model)
        return bank.model
    return model or DEFAULT_MODEL


def expand_thresholds(thresholds: Mapping[str, float], class_names: Sequence[str]) -> dict[str, float]:
    """Apply the threshold without a class name to every class that has none of its own."""
    named = {name: value for name, value in thresholds.items() if name}
    return dict.fromkeys(class_names, thresholds[""]) | named if "" in thresholds else named
