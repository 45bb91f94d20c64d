"""Merges the results of the ranks that share a run."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

from petdino_core import distributed

CHUNK_SIZE = 256
"""Results that each rank computes between gathers. More use more memory, and fewer make ranks wait more often."""


def merge_shards[R](shard_results: Iterable[R], total: int) -> Iterator[R]:
    """Yield all `total` results in input order on the main process, and none elsewhere. Every rank must iterate."""
    remaining = iter(shard_results)
    for _ in range(math.ceil(total / distributed.get_world_size()) // CHUNK_SIZE + 1):
        with distributed.share_errors():
            chunk = list(islice(remaining, CHUNK_SIZE))
        yield from distributed.gather_in_order(chunk)
