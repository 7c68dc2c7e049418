"""Finds copies of images: identical files, and resized, re-encoded or rotated versions.

A k-d tree over the thumbnails' lowest frequencies gives each image a few candidates, so time and memory are
almost linear. A candidate is a copy if the two thumbnails agree everywhere, in brightness and in colour.
Embeddings cannot decide this, because they are trained to ignore what distinguishes two similar images.
"""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dct
from scipy.ndimage import uniform_filter
from scipy.spatial import KDTree

from pipeline_lib.datasets.signatures import MIN_DECODED_SIDE, Signature, iterate_signatures

FREQUENCY_COUNT = 5  # DCT coefficients per axis in the search tree
CANDIDATE_COUNT = 6  # per image and rotation
SEARCH_EPSILON = 1  # the search skips tree cells beyond 1 / (1 + epsilon) of its radius
BATCH_SIZE = 1024
# The constants below are in 8-bit levels. "Detail" is the RMS of a thumbnail minus its local mean.
SEARCH_RADIUS = 4  # the RMS difference of the lowest frequencies
MIN_DETAIL = 1  # an image with less is blank, and matches only identical files
MAX_CHROMA_DIFFERENCE = 16  # leaves room for a lost colour profile
DETAIL_NOISE, LOCAL_NOISE = 1, 4  # added to the detail, since compression also changes smooth images
# The tolerances are fractions of the detail.
DETAIL_TOLERANCE = 0.4  # for the detail of the difference
LOCAL_TOLERANCE = 1.2  # for the largest local difference
# Images of equal size have no resampling error. The stricter tolerance separates the frames of a video.
EQUAL_SIZE_LOCAL_TOLERANCE = 0.5


class Duplicate(NamedTuple):
    """The image at `row` is a copy of the image at `original_row`."""

    row: int
    original_row: int
    distance: float  # from 0 for equal thumbnails to 1 at the limit of the test
    is_identical: bool  # whether the two files have the same content


def find_duplicates(paths: Sequence[str | Path]) -> list[Duplicate]:
    """Return every image that is a copy of an earlier one, in the order of `paths`.

    Copies of copies form one group, whose first image is the original of all the others.

    Args:
        paths: The image files. Unreadable ones are ignored.
    """
    return group_duplicates(list(iterate_signatures(paths)))


def group_duplicates(signatures: Sequence[Signature | None]) -> list[Duplicate]:
    """Like `find_duplicates`, for signatures that are already computed."""
    readable = _select_readable(signatures)
    first_rows: dict[str, int] = {}
    groups = DisjointSet(readable)
    for row, signature in readable.items():
        groups.merge(first_rows.setdefault(signature.sha256, row), row)
    distinct = {row: readable[row] for row in first_rows.values()}
    distances: dict[str, float] = {}  # from each file content to its closest copy
    for row, other_row, distance in _match_thumbnails(distinct, distinct):
        groups.merge(row, other_row)
        for sha256 in (distinct[row].sha256, distinct[other_row].sha256):
            distances[sha256] = min(distance, distances.get(sha256, 1))

    duplicates = []
    for group in groups.subsets():
        original_row = min(group)
        for row in group - {original_row}:
            is_identical = readable[row].sha256 == readable[original_row].sha256
            distance = 0.0 if is_identical else distances[readable[row].sha256]
            duplicates.append(Duplicate(row, original_row, distance, is_identical))
    return sorted(duplicates)


def find_modified_copies(
    signatures: Sequence[Signature | None], originals: Sequence[Signature | None]
) -> np.ndarray:
    """Return a mask of the `signatures` that are copies, but not identical files, of any of `originals`."""
    is_copy = np.zeros(len(signatures), bool)
    for row, _, _ in _match_thumbnails(_select_readable(signatures), _select_readable(originals)):
        is_copy[row] = True
    return is_copy


def _select_readable(signatures: Sequence[Signature | None]) -> dict[int, Signature]:
    return {row: signature for row, signature in enumerate(signatures) if signature}


def _match_thumbnails(
    queries: dict[int, Signature], originals: dict[int, Signature]
) -> Iterator[tuple[int, int, float]]:
    """Yield the query's key, the original's key and the distance, for copies whose files differ."""
    if not queries or not originals:
        return
    original_rows = list(originals)
    original_batches = batched(originals.values(), BATCH_SIZE, strict=False)
    tree = KDTree(np.concatenate([_compute_descriptors(_stack_luma(batch)) for batch in original_batches]))
    for rows in batched(queries, BATCH_SIZE, strict=False):
        luma = _stack_luma([queries[row] for row in rows])
        for turn_count in range(4):  # resizing scripts often drop the Exif orientation without applying it
            descriptors = _compute_descriptors(np.rot90(luma, turn_count, (1, 2)))
            _, neighbours = tree.query(
                descriptors, CANDIDATE_COUNT, eps=SEARCH_EPSILON, distance_upper_bound=SEARCH_RADIUS
            )
            pairs = [
                (rows[position], original_rows[neighbours[position, rank]])
                for position, rank in np.argwhere(neighbours < tree.n)
            ]
            pairs = [(row, other) for row, other in pairs if queries[row].sha256 != originals[other].sha256]
            if not pairs:
                continue
            distances = _compute_distances(
                [queries[row] for row, _ in pairs], [originals[other] for _, other in pairs], turn_count
            )
            for position in np.flatnonzero(distances <= 1):
                yield *pairs[position], float(distances[position])


def _stack_luma(signatures: Sequence[Signature]) -> np.ndarray:
    return np.array([signature.luma for signature in signatures], np.float32)


def _compute_descriptors(luma: np.ndarray) -> np.ndarray:
    """Return the lowest frequencies of `luma` [N, S, S], scaled so that distances are RMS differences."""
    side = luma.shape[1]
    basis = dct(np.eye(side, dtype=np.float32), axis=0, norm="ortho")[:FREQUENCY_COUNT]
    return (basis @ np.ascontiguousarray(luma) @ basis.T).reshape(len(luma), -1) / side


def _compute_distances(
    queries: Sequence[Signature], originals: Sequence[Signature], turn_count: int
) -> np.ndarray:
    """Return each pair's largest difference as a fraction of its tolerance, after rotating the query."""
    luma, original_luma = np.rot90(_stack_luma(queries), turn_count, (1, 2)), _stack_luma(originals)
    chroma = np.rot90(np.array([query.chroma for query in queries], np.float32), turn_count, (1, 2))
    chroma_difference = np.abs(chroma - np.array([original.chroma for original in originals])).max((1, 2, 3))

    high_pass, original_high_pass = _apply_high_pass(luma), _apply_high_pass(original_luma)
    detail = np.maximum(_compute_rms(high_pass), _compute_rms(original_high_pass))
    detail_difference = _compute_rms(high_pass - original_high_pass)
    local_difference = np.abs(uniform_filter(luma - original_luma, 2, axes=(1, 2))).max((1, 2))
    has_equal_size = [
        turn_count == 0 and query.size == original.size and min(query.size) >= MIN_DECODED_SIDE
        for query, original in zip(queries, originals, strict=True)
    ]
    local_tolerance = np.where(has_equal_size, EQUAL_SIZE_LOCAL_TOLERANCE, LOCAL_TOLERANCE)
    fractions = [
        chroma_difference / MAX_CHROMA_DIFFERENCE,
        detail_difference / (DETAIL_TOLERANCE * (detail + DETAIL_NOISE)),
        local_difference / (local_tolerance * (detail + LOCAL_NOISE)),
    ]
    return np.where(detail >= MIN_DETAIL, np.max(fractions, axis=0), np.inf)


def _apply_high_pass(luma: np.ndarray) -> np.ndarray:
    return luma - uniform_filter(luma, 5, axes=(1, 2))


def _compute_rms(images: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(images).mean((1, 2)))
