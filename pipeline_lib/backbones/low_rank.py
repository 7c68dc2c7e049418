"""Compress a view's patch vectors by a low-rank factorization with 4-bit factors.

An image shows few objects, so its patches lie near a low-dimensional subspace, which subspace iteration
finds using only matrix products. Unlike clustering, it can therefore be traced into the tower's ONNX
graph (see onnx/tracer.py), and its result is continuous in the patches.
"""

import numpy as np
import torch
from torch import Tensor

RANK = 48  # 26 KB per image for SigLIP2. Rank 34 would be under 20 KB, but cost up to 0.5 mAP on COCO
MAX_FULL_RANK_PATCHES = 64  # up to this count, factorization would save little
ITERATION_COUNT = 4
MIN_SINGULAR_VALUE = 0.01  # relative to the largest; weaker directions are not fully normalized
CLIP_RANGE = 2.6  # in standard deviations: the best range for 16 uniform levels on a Gaussian
ERROR_FLOOR = 0.005  # added to a patch's squared error, so that its weight stays positive
SCALE_MULTIPLIER = 256.0  # scales are stored in float16, which loses precision below 1e-4


def get_rank(patch_count: int, *, full_rank: bool) -> int:
    """Return the rank at which patches are stored, or 0 for full rank."""
    return 0 if full_rank or patch_count <= MAX_FULL_RANK_PATCHES else RANK


def compress_patches(patches: Tensor, *, full_rank: bool) -> tuple[Tensor, ...]:
    """Return the stored form of `patches` [V, P, D]: three factors or, at full rank, one int8 tensor."""
    patch_count = patches.shape[1]
    if not get_rank(patch_count, full_rank=full_rank):
        return (quantize_vectors(patches),)
    return _factorize_patches(patches / _norm(patches), patch_count)


def quantize_vectors(vectors: Tensor) -> Tensor:
    """Scale each vector to the full int8 range and round it, which preserves only its direction."""
    vectors = vectors.float()
    return (vectors / (_max_abs(vectors) / 127.0)).round().to(torch.int8)


def compute_coefficients(codes: Tensor, scales: Tensor) -> Tensor:
    """Return each patch's coefficients [..., P, 1 + RANK]. Times the basis, they give its unit vector."""
    scales = scales.float() / SCALE_MULTIPLIER
    return torch.cat([scales[..., :1], codes.float() * scales[..., 1:]], -1)


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Pack odd integers from -15 to 15 [..., n] two per byte, with the first half in the low bits."""
    low, high = np.split((values + 15).view(np.uint8), 2, -1)  # even numbers, twice the nibbles
    packed = high * 8
    packed |= low // 2  # NumPy vectorizes these operations, but not shifts of bytes
    return packed


def unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    values = np.concatenate([packed & 15, packed // 16], -1).view(np.int8)
    values += values
    values -= 15
    return values


def _factorize_patches(patches: Tensor, patch_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Factorize unit vectors [V, P, D].

    Returns:
        A basis [V, 1 + RANK, D] whose first vector is the mean, codes [V, P, RANK] and scales [V, P, 2].
    """
    mean = patches.mean(1, keepdim=True)
    centred = patches - mean
    squared_norms = _squared_norm(centred)
    directions, coordinates = _find_subspace(centred, squared_norms, patch_count)
    codes = _quantize_to_4_bits(coordinates / _max_abs(coordinates))
    deviations = (directions * directions).mean(2, keepdim=True).sqrt().clamp(1e-12)
    directions = _quantize_to_4_bits(directions / (deviations * CLIP_RANGE))
    quantized_mean = quantize_vectors(mean).float()
    # Each patch keeps its distance from the mean. Shrinking towards the mean would lower the top scores.
    offsets = codes @ directions
    mean_scale = _norm(mean) / _norm(quantized_mean)
    offset_scales = squared_norms.sqrt() / _norm(offsets)
    norms = _norm(mean_scale * quantized_mean + offset_scales * offsets)
    scales = torch.cat([mean_scale / norms, offset_scales / norms], 2) * SCALE_MULTIPLIER
    return torch.cat([quantized_mean, directions], 1).to(torch.int8), codes.to(torch.int8), scales


def _find_subspace(centred: Tensor, squared_norms: Tensor, patch_count: int) -> tuple[Tensor, Tensor]:
    """Return directions [V, RANK, D] and each patch's coordinates [V, P, RANK], by reweighted iteration."""
    gram = centred @ centred.mT  # [V, P, P], which is smaller than the patches
    # RandomState's stream is the same in every version of NumPy.
    initial = np.random.RandomState(0).standard_normal((1, patch_count, RANK)).astype(np.float32)
    coordinates = torch.from_numpy(initial).to(centred.device, non_blocking=True)
    weights = squared_norms * 0.0 + 1.0  # `ones_like`, in operations that the tracer supports
    for _ in range(ITERATION_COUNT):
        weighted = weights * coordinates
        coordinates = gram @ weighted
        orthonormalizer = _compute_orthonormalizer(weighted.mT @ coordinates)
        coordinates = coordinates @ orthonormalizer
        # Unweighted least squares would fit many background patches and lose a small object's only patch.
        errors = (squared_norms - _squared_norm(coordinates)).clamp(0.0) + ERROR_FLOOR
        weights = weights * errors / errors.mean(1, keepdim=True)
    directions = (weighted @ orthonormalizer).mT @ centred
    # The directions' norms are below 1 if the patches span fewer than RANK dimensions.
    return directions, coordinates * _norm(directions).mT


def _compute_orthonormalizer(gram: Tensor) -> Tensor:
    """Return the matrix that orthonormalizes the columns whose Gram matrix is `gram` [V, RANK, RANK].

    This is an inverse square root, by the Newton-Schulz iteration. Each step is scaled as far as the
    lowest singular value allows (Chen and Chow, 2014).
    """
    identity = torch.eye(RANK, device=gram.device)
    column_norms = (gram * identity).sum(2, keepdim=True).clamp(1e-24).sqrt()
    root = gram / column_norms / column_norms.mT
    frobenius_norm = _squared_norm(root).sum(1, keepdim=True).sqrt().clamp(1e-6)
    root, inverse_root = root / frobenius_norm, root * 0.0 + identity
    lower_bound = MIN_SINGULAR_VALUE
    while lower_bound < 0.999:
        scale = (3 / (1 + lower_bound + lower_bound**2)) ** 0.5
        linear, cubic = 1.5 * scale, -0.5 * scale**3
        step = (inverse_root @ root) * cubic + identity * linear
        root, inverse_root = root @ step, step @ inverse_root
        lower_bound = linear * lower_bound + cubic * lower_bound**3
    return inverse_root / column_norms / frobenius_norm.sqrt()


def _quantize_to_4_bits(values: Tensor) -> Tensor:
    """Map the range from -1 to 1 onto the odd integers from -15 to 15."""
    return (values * 7.5).floor().clamp(-8.0, 7.0) * 2.0 + 1.0


def _squared_norm(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(-1, keepdim=True)


def _norm(vectors: Tensor) -> Tensor:
    return _squared_norm(vectors).sqrt().clamp(1e-12)


def _max_abs(vectors: Tensor) -> Tensor:
    return vectors.abs().amax(-1, keepdim=True).clamp(1e-12)
