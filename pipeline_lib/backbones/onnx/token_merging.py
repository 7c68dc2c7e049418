"""Token merging (Bolya et al., 2023) in a graph: late in the tower, similar patches become one token."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline_lib.backbones.models.transformer import Block, apply_layer_norm
from pipeline_lib.backbones.onnx.tracer import SymbolicTensor

# Merging earlier, or merging more patches, lowers the accuracy on aerial images.
MERGE_DEPTH = 2 / 3  # as a fraction of the blocks
MERGE_FRACTION = 1 / 4  # of the patches
MIN_PATCH_COUNT = 196  # with fewer, and so larger, patches, neighbours differ too much


def apply_blocks_with_merging(x: Any, blocks: Sequence[Block], patch_count: int) -> SymbolicTensor:
    """Apply `blocks` to `x` [1, patch_count, width]. Each merged token is copied back to all its patches."""
    add_node = x.graph.add_node
    token_count = patch_count - round(MERGE_FRACTION * patch_count)
    mask = None
    for block_number, block in enumerate(blocks, 1):
        q, k, v = block.project_qkv(x)
        x = x + block.attend(q, k, v, mask)
        if block_number == round(MERGE_DEPTH * len(blocks)):
            descriptors = [k, v, apply_layer_norm(x, block.norm2, block.config.eps)]
            kept, removed, targets = _match_patches(descriptors, patch_count, token_count)
            # A matrix product, unlike a scatter, sums in the same order on any number of threads.
            assignment = add_node("Equal", np.arange(token_count)[:, None], targets).float()
            rows = x.reshape(patch_count, -1)
            group_sizes = assignment.sum(1, keepdim=True) + 1.0
            x = ((rows.take(kept) + assignment @ rows.take(removed)) / group_sizes).reshape(
                1, token_count, -1
            )
            # Proportional attention: a token's weight is multiplied by the number of its patches.
            log_sizes = add_node("Log", group_sizes.reshape(1, token_count))
            mask = add_node("Expand", log_sizes, [token_count, token_count])
        x = block.feed_forward(x)
    patch_indices = x.graph.cat([kept, removed], 0)
    token_indices = add_node("Concat", np.arange(token_count), targets, axis=0)
    return x.take(add_node("ScatterElements", np.arange(patch_count), patch_indices, token_indices), axis=1)


def _match_patches(
    descriptors: list[Any], patch_count: int, token_count: int
) -> tuple[SymbolicTensor, SymbolicTensor, SymbolicTensor]:
    """Match patches across a checkerboard partition, by the cosines of `descriptors` [1, patches, width].

    The source patches that are most similar to a destination patch are removed.

    Returns:
        The `token_count` kept patches, the removed patches, and each removed one's target among the kept.
    """
    graph = descriptors[0].graph
    parity = np.indices((math.isqrt(patch_count),) * 2).sum(0).flatten() % 2
    sources, destinations = np.flatnonzero(parity == 0), np.flatnonzero(parity == 1)

    def compute_cosines(descriptor: SymbolicTensor) -> SymbolicTensor:
        rows = descriptor.reshape(patch_count, -1)
        rows = rows * graph.add_node("Reciprocal", (rows * rows).sum(1, keepdim=True).sqrt().clamp(1e-12))
        return graph.add_node("Gemm", rows.take(sources), rows.take(destinations), transB=1)

    similarity = graph.add_node("Sum", *map(compute_cosines, descriptors))
    _, order = graph.add_multi_output_node("TopK", 2, similarity.amax(1, keepdim=False), [len(sources)])
    removed_count = patch_count - token_count
    most_similar = order.take(np.arange(removed_count))
    least_similar = order.take(np.arange(removed_count, len(sources)))
    kept = graph.add_node("Concat", destinations, graph.add_node("Gather", sources, least_similar), axis=0)
    removed = graph.add_node("Gather", sources, most_similar)
    return kept, removed, graph.add_node("ArgMax", similarity, axis=1, keepdims=0).take(most_similar)
