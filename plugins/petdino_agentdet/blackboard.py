"""The state that the agents share for one image, and their two execution orders."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Literal

from PIL import Image
from torch import Tensor

from petdino_agentdet.pretrained import VisionEncoder
from petdino_agentdet.regions import RegionProposer

type ExecutionOrder = Literal["blackboard", "chain"]


class ImageFeatures:
    """An image and its features. Each is computed once, on first use by any agent."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self._patches: dict[VisionEncoder, Tensor] = {}
        self._locks: dict[VisionEncoder, Lock] = {}
        self._regions: dict[RegionProposer, Tensor] = {}

    def get_patches(self, encoder: VisionEncoder) -> Tensor:
        with self._locks.setdefault(encoder, Lock()):
            if encoder not in self._patches:
                self._patches[encoder] = encoder(self.image)
        return self._patches[encoder]

    def get_regions(self, proposer: RegionProposer) -> Tensor:
        if proposer not in self._regions:  # No lock: the Curator waits for Pinner, the only other caller.
            self._regions[proposer] = proposer.propose_regions(self.image)
        return self._regions[proposer]

    @cached_property
    def digest(self) -> int:
        """A hash of the pixels that fits in an int64. Knowledge bases store it."""
        return int.from_bytes(hashlib.sha256(self.image.tobytes()).digest()[:7])


@dataclass(frozen=True, eq=False)
class References:
    """The entries of one class that are most similar to regions of the image, best first."""

    vectors: Tensor
    """[R, D + K + 1] an entry's embedding, its attribute's embedding, and its similarity to the nearest region."""
    boxes: Tensor
    """[R, 4] that region."""
    similarity_maps: Tensor
    """[3, G, G] each patch's similarity to the class's nearest and mean entry, and its margin over other classes."""


@dataclass(frozen=True, eq=False)
class Blackboard:
    """Each post is a future, which is also its ready flag: an agent that reads a post blocks until it is set."""

    features: ImageFeatures
    names: Sequence[str]
    cues: Future[dict[str, float]] = field(default_factory=Future)
    """Posted by Scout: the names that may be in the image, with their probabilities."""
    references: Future[dict[str, References]] = field(default_factory=Future)
    """Posted by Pinner."""
    detections: Future[dict[str, Tensor]] = field(default_factory=Future)
    """Posted by the Judge: [N, 5] boxes and their scores, by name."""
    accepted_count: Future[int] = field(default_factory=Future)
    """Posted by the Curator: the number of regions that passed the gate."""

    def run_agents(self, order: ExecutionOrder = "blackboard", **agents: Callable[[Blackboard], object]) -> None:
        """Set the post that each keyword names to its agent's result: concurrently, or in sequence for "chain"."""

        def run_agent(post_name: str) -> None:
            post = getattr(self, post_name)
            try:
                post.set_result(agents[post_name](self))
            except Exception as error:
                post.set_exception(error)  # Otherwise its readers would deadlock.
                raise

        with ThreadPoolExecutor(1 if order == "chain" else len(agents)) as pool:
            list(pool.map(run_agent, agents))
