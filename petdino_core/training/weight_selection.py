"""Keeps the weights that score best on held-out images, with the starting weights as the first candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class WeightSelection:
    """The field names are keys of `selection` in checkpoint.pt."""

    metric_names: Sequence[str]
    """A candidate needs the highest sum of these so far, and none of them may be below the start's."""
    max_stale_count: int
    stale_count: int = 0
    """The number of validations since the best one."""
    validated_step: int | None = None
    start_scores: list[float] = field(default_factory=list)
    best_scores: list[float] = field(default_factory=list)
    best_step: int = 0
    best_parameters: dict[str, Tensor] = field(default_factory=dict)

    @property
    def should_stop(self) -> bool:
        return self.stale_count >= self.max_stale_count

    def add_candidate(self, step: int, metrics: Mapping[str, float], parameters: Mapping[str, Tensor]) -> None:
        """A tie goes to the later candidate, since a few held-out images often cannot tell two apart."""
        scores = [metrics.get(name, 0.0) for name in self.metric_names]
        if self.validated_step is None:
            self.start_scores = scores
        self.validated_step = step
        is_worse_than_start = any(score < start for score, start in zip(scores, self.start_scores, strict=True))
        if is_worse_than_start or sum(scores) < sum(self.best_scores):
            self.stale_count += 1
            return
        self.stale_count = 0
        self.best_scores = scores
        self.best_step = step
        self.best_parameters = {name: tensor.detach().to("cpu", copy=True) for name, tensor in parameters.items()}
