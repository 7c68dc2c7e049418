"""Sampling of the classes that each request names.

Every class is the primary class of the same number of requests, and a request depends only on the seed, its
primary class and its number. The other classes come from a consistent-hashing ring, where a new class takes
over only its own share. Most requests therefore survive a change of the class list and hit the cache.
"""

import hashlib
from bisect import bisect
from collections.abc import Iterator
from itertools import count

from pipeline_lib.vocabulary.vocabulary import Vocabulary, normalize_name

VIRTUAL_NODE_COUNT = 128  # per class; shares of the ring then differ by about a tenth


def compute_stable_hash(*parts: object) -> int:
    """Return a 63-bit hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def sample_class_groups(
    vocabulary: Vocabulary, per_class: int, max_group_size: int, seed: int
) -> Iterator[tuple[list[int], int]]:
    """Yield 1 to `max_group_size` distinct class indices and a sampling seed for each request."""
    keys = [normalize_name(name) for name in vocabulary.names]
    ring = sorted(
        (compute_stable_hash(seed, key, node), index)
        for index, key in enumerate(keys)
        for node in range(VIRTUAL_NODE_COUNT)
    )
    for primary_index, key in enumerate(keys):
        for number in range(per_class):
            request_hash = compute_stable_hash(seed, "request", key, number)
            group, attempts = [primary_index], count()
            while len(group) < min(1 + number % max_group_size, len(keys)):
                _, partner = ring[
                    bisect(ring, (compute_stable_hash(request_hash, next(attempts)),)) % len(ring)
                ]
                if partner not in group:
                    group.append(partner)
            yield group, request_hash % 2**31
