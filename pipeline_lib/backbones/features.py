"""Image features, and the binary rows in which image and text vectors are stored.

A plain row is a global vector in float16, followed by each region or token vector in int8. Those are
unit vectors, so each is scaled to the full int8 range and needs no stored scale. A row with several
views or with low-rank patches has a header, followed by the fields of `Features`.

Shapes: B images, V views per image, P patches per view, R regions per image, D dimensions.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline_lib.backbones.low_rank import (
    compress_patches,
    compute_coefficients,
    get_rank,
    pack_nibbles,
    unpack_nibbles,
)
from pipeline_lib.errors import InputError

MAX_REGIONS_PER_BATCH = 4096
MAX_GPU_REGIONS_PER_BATCH = 65536
SERIALIZATION_BATCH_SIZE = 32  # images; few enough that intermediate arrays stay in the CPU cache
ROW_HEADER = struct.Struct("<2sHHHH")  # magic, format version, views, patches per view, rank (0: full)
ROW_MAGIC = b"\xff\xff"  # NaN in float16, so no plain row starts with it
ROW_FORMAT_VERSION = 2


def unit(vectors: Tensor) -> Tensor:
    """Normalize vectors to length 1.

    Args:
        vectors: A tensor [..., D] of any dtype.

    Returns:
        A float32 tensor of the same shape.
    """
    return normalize(vectors.float(), dim=-1)


def pack_plain_row(pooled: Tensor, parts: Tensor) -> bytes:
    """Serialize a unit vector [D] and the int8 vectors [n, D] of its regions or tokens."""
    return pooled.cpu().numpy().astype("<f2").tobytes() + parts.cpu().numpy().tobytes()


def pack_plain_rows(pooled: Tensor, parts: Tensor) -> list[bytes]:
    """Serialize unit vectors [B, D] and int8 vectors [B, n, D] on the CPU, as `pack_plain_row` does."""
    pairs = zip(pooled.numpy().astype("<f2", copy=False), parts.contiguous().numpy(), strict=True)
    return [vector.tobytes() + int8_vectors.tobytes() for vector, int8_vectors in pairs]


def unpack_plain_rows(rows: Sequence[bytes], dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the global vectors [B, D], all int8 vectors concatenated [n, D], and each row's count [B]."""
    pooled = np.frombuffer(bytearray().join(row[: 2 * dim] for row in rows), "<f2")
    parts = np.frombuffer(bytearray().join(memoryview(row)[2 * dim :] for row in rows), np.int8)
    counts = torch.tensor([len(row) // dim - 2 for row in rows])
    return torch.from_numpy(pooled).view(-1, dim), torch.from_numpy(parts).view(-1, dim), counts


def read_pooled_vectors(rows: Sequence[bytes], dim: int) -> Tensor:
    """Return the float16 global vectors [B, D] of image rows, without unpacking their regions."""
    start = ROW_HEADER.size if rows[0].startswith(ROW_MAGIC) else 0
    return unpack_plain_rows([row[start : start + 2 * dim] for row in rows], dim)[0]


def compute_row_size(view_count: int, patch_count: int, dim: int, *, full_rank: bool = False) -> int:
    """Return the size in bytes of one image's row."""
    return _build_row_dtype(view_count, patch_count, get_rank(patch_count, full_rank=full_rank), dim).itemsize


@cache
def _build_row_dtype(view_count: int, patch_count: int, rank: int, dim: int) -> np.dtype:
    return np.dtype(
        [
            ("header", "u1", (ROW_HEADER.size if rank or view_count > 1 else 0,)),
            ("vectors", "<f2", (view_count, dim)),
            ("basis", "i1", (view_count, 1 if rank else patch_count, dim)),
            ("directions", "u1", (view_count, rank // 2 * dim)),
            ("codes", "u1", (view_count, rank // 2 * patch_count)),
            ("scales", "<f2", (view_count, patch_count, 2 if rank else 0)),
        ]
    )


@dataclass(frozen=True)
class Features:
    """The features of B images, each encoded in V views (the whole image, then any tiles) of P patches.

    An image's regions are the patches of each view in order, followed by the tiles' global vectors.
    The fields are a compressed form (see low_rank.py): read them through `pooled`, `against` and `regions`.
    """

    vectors: Tensor  # [B, V, D]: each view's global unit vector
    basis: Tensor  # [B, V, K, D] int8: the patches' basis or, at full rank, the patches themselves
    codes: Tensor  # [B, V, P, K - 1] int8; the last axis is empty at full rank
    scales: Tensor  # [B, V, P, 2] float16; the last axis is empty at full rank

    @staticmethod
    def from_views(pooled: Tensor, patches: Tensor, *, full_rank: bool = False) -> Features:
        """Compress a tower's outputs as storage does, so that stored and new features score the same.

        Args:
            pooled: The global vectors [B, V, D].
            patches: The patch vectors [B, V, P, D].
            full_rank: Whether to skip the low-rank factorization.
        """
        compressed = compress_patches(patches.flatten(0, 1).float(), full_rank=full_rank)
        return Features.from_compressed(pooled.shape[1], pooled.flatten(0, 1), *compressed)

    @staticmethod
    def from_compressed(view_count: int, *outputs: Tensor) -> Features:
        """Build features from the global vectors [B · V, D] followed by the outputs of `compress_patches`."""
        pooled, basis, *factors = (output.unflatten(0, (-1, view_count)) for output in outputs)
        vectors = unit(pooled).half().float()
        if not factors:
            return _build_full_rank_features(vectors, basis)
        codes, scales = factors
        return Features(vectors, basis, codes, scales.half())

    @staticmethod
    def from_vectors(pooled: Tensor, regions: Tensor) -> Features:
        """Build full-rank features of one view from global vectors [B, D] and regions [B, R, D]."""
        return Features.from_views(pooled[:, None], regions[:, None], full_rank=True)

    @property
    def pooled(self) -> Tensor:
        """Each whole image's unit vector [B, D]."""
        return self.vectors[:, 0]

    @property
    def device(self) -> torch.device:
        return self.vectors.device

    @property
    def views(self) -> int:
        """The number of views per image."""
        return self.vectors.shape[1]

    @property
    def region_count(self) -> int:
        return self.views * (self.codes.shape[2] + 1) - 1

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self._fields)

    @property
    def regions(self) -> Tensor:
        """The regions' unit vectors [B, R, D]. `against` and `gather_regions` need far less memory."""
        return self._map_regions(lambda vectors: vectors)

    def against(self, vectors: Tensor) -> Tensor:
        """Compute `regions @ vectors.T` without decompressing the regions.

        Args:
            vectors: A tensor [C, D], such as one vector per class.

        Returns:
            The dot products [B, R, C].
        """
        return self._map_regions(lambda basis: basis @ vectors.T)

    def gather_regions(self, indices: Tensor) -> Tensor:
        """Return the unit vectors [B, k, D] of each image's regions at `indices` [B, k]."""
        image = torch.arange(len(self), device=indices.device)[:, None]
        patch_count = self.codes.shape[2]
        view = (indices // patch_count).clamp_max(self.views - 1)
        patch = indices % patch_count
        if self._rank:
            coefficients = compute_coefficients(
                self.codes[image, view, patch], self.scales[image, view, patch]
            )
            view_mask = view[..., None] == torch.arange(self.views, device=indices.device)
            coefficients = (view_mask[..., None] * coefficients[:, :, None]).flatten(2)  # [B, k, V · K]
            batches = zip(coefficients.split(32), self.basis.flatten(1, 2).split(32), strict=True)
            patches = torch.cat([batch @ basis.float() for batch, basis in batches])
        else:
            patches = unit(self.basis[image, view, patch])
        tile = (indices - self.views * patch_count + 1).clamp_min(0)
        return torch.where(tile[..., None] > 0, self.vectors[image, tile], patches)

    def flatten_views(self) -> Features:
        """Return B · V single-view images, ordered by image and then by view."""
        return Features(*(field.flatten(0, 1)[:, None] for field in self._fields))

    def get_batch_size(self, device: torch.device) -> int:
        """Return the number of images to score in one call on `device`."""
        max_regions = MAX_REGIONS_PER_BATCH if device.type == "cpu" else MAX_GPU_REGIONS_PER_BATCH
        return max(1, max_regions // self.region_count)

    def batches(self) -> Iterator[Features]:
        """Yield slices that are small enough to score in one call."""
        batch_size = self.get_batch_size(self.device)
        return (self[start : start + batch_size] for start in range(0, len(self), batch_size))

    @staticmethod
    def concat(batches: Iterable[Features], count: int | None = None) -> Features:
        """Concatenate `batches`. Given the total image `count`, only one batch is held at a time."""
        if count is None:
            batches = list(batches)
            return Features(
                torch.cat([batch.vectors for batch in batches]),
                torch.cat([batch.basis for batch in batches]),
                torch.cat([batch.codes for batch in batches]),
                torch.cat([batch.scales for batch in batches]),
            )
        buffers: list[Tensor] = []
        start = 0
        for batch in batches:
            if not buffers:
                buffers = [field.new_empty(count, *field.shape[1:]) for field in batch._fields]
            for buffer, field in zip(buffers, batch._fields, strict=True):
                buffer[start : start + len(batch)] = field
            start += len(batch)
        return Features(*buffers)[:start]

    def to_rows(self) -> list[bytes]:
        """Serialize each image to one row."""
        fields = [field.cpu().numpy() for field in self._fields]
        rows = []
        for start in range(0, len(self), SERIALIZATION_BATCH_SIZE):
            rows += _pack_rows(*(field[start : start + SERIALIZATION_BATCH_SIZE] for field in fields))
        return rows

    @staticmethod
    def from_rows(rows: Sequence[bytes], dim: int) -> Features:
        """Deserialize rows that all come from one encoder, whose vectors have `dim` dimensions."""
        magic, version, view_count, patch_count, rank = ROW_HEADER.unpack_from(rows[0])
        if magic != ROW_MAGIC:
            view_count, patch_count, rank = 1, len(rows[0]) // dim - 2, 0
        elif version != ROW_FORMAT_VERSION:
            raise InputError(f"these features have format version {version}: upgrade wordsight")
        row_dtype = _build_row_dtype(view_count, patch_count, rank, dim)
        vectors = np.empty((len(rows), view_count, dim), np.float16)
        basis = np.empty((len(rows), view_count, 1 + rank if rank else patch_count, dim), np.int8)
        codes = np.empty((len(rows), view_count, patch_count, rank), np.int8)
        scales = np.empty((len(rows), view_count, patch_count, 2 if rank else 0), np.float16)
        for start in range(0, len(rows), SERIALIZATION_BATCH_SIZE):
            batch = slice(start, start + SERIALIZATION_BATCH_SIZE)
            table = np.frombuffer(b"".join(rows[batch]), row_dtype)
            vectors[batch], scales[batch] = table["vectors"], table["scales"]
            basis[batch, :, : table["basis"].shape[2]] = table["basis"]
            if rank:
                basis[batch, :, 1:] = unpack_nibbles(table["directions"]).reshape(-1, view_count, rank, dim)
                codes[batch] = unpack_nibbles(table["codes"]).reshape(-1, view_count, patch_count, rank)
        return Features(torch.from_numpy(vectors).float(), *map(torch.from_numpy, (basis, codes, scales)))

    def to(self, device: torch.device) -> Features:
        return Features(*(field.to(device) for field in self._fields))

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, index: slice | Tensor | list[int]) -> Features:
        return Features(*(field[index] for field in self._fields))

    @property
    def _fields(self) -> tuple[Tensor, ...]:
        return self.vectors, self.basis, self.codes, self.scales

    @property
    def _rank(self) -> int:
        return self.codes.shape[3]

    def _map_regions(self, linear_map: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `linear_map` to every region by applying it to the basis only."""
        basis = self.basis.float()
        if self._rank:
            patches = compute_coefficients(self.codes, self.scales) @ linear_map(basis)
        else:
            patches = linear_map(basis) / basis.norm(dim=3, keepdim=True).clamp_min(1)
        patches = patches.flatten(1, 2)
        return torch.cat([patches, linear_map(self.vectors[:, 1:])], 1) if self.views > 1 else patches


def _pack_rows(vectors: np.ndarray, basis: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> list[bytes]:
    """Serialize the fields of `Features`."""
    image_count, view_count, patch_count, rank = codes.shape
    table = np.empty(image_count, _build_row_dtype(view_count, patch_count, rank, vectors.shape[2]))
    if table["header"].shape[1]:
        table["header"] = list(ROW_HEADER.pack(ROW_MAGIC, ROW_FORMAT_VERSION, view_count, patch_count, rank))
    table["vectors"], table["scales"] = vectors, scales
    table["basis"] = basis[:, :, : table["basis"].shape[2]]
    if rank:
        table["directions"] = pack_nibbles(basis[:, :, 1:].reshape(image_count, view_count, -1))
        table["codes"] = pack_nibbles(codes.reshape(image_count, view_count, -1))
    return [row.tobytes() for row in table.view(np.uint8).reshape(image_count, -1)]


def _build_full_rank_features(vectors: Tensor, patches: Tensor) -> Features:
    empty = patches[..., :0]
    return Features(vectors, patches, empty, empty.half())
