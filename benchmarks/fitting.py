"""Fits the networks and the gate of the calibration to labelled cells. A cell is one class in one image."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pipeline_lib.calibration.adaptation import compute_gate
from pipeline_lib.calibration.mlp import compute_logits
from pipeline_lib.store.tensors import Tensors

HIDDEN_SIZE = 10
ENSEMBLE_SIZE = 3
STEP_COUNT = 110
WEIGHT_DECAY = 1.5e-3
LINEAR_WEIGHT_DECAY = 1e-4
GATE_WEIGHT_DECAY = 3e-4
INPUT_NOISE = 0.1
LIKELIHOOD_WEIGHT = 0.25
RANKING_WEIGHT = 1.5  # of a likelihood that depends only on the order of each class's images
FALSE_TAG_COUNT = 10  # for a class without positives, this many tags count as an F1 of 0.5
# The single-label branch starts as the competitor margin, and a test of the subject that dense lists tighten.
SINGLE_LABEL_START = torch.tensor([[2.5, 0.0], [0.0, 2.0], [0.0, -1.0]])
SINGLE_LABEL_DECAY = 1e-3


class Examples(NamedTuple):
    """N images with C classes."""

    inputs: Tensor  # [N, C, F]
    labels: Tensor  # [N, C], boolean
    sampling_rates: Tensor  # [N, C]: the probability of keeping a negative cell
    class_weights: Tensor  # [C]


class Cells(NamedTuple):
    """All positive cells of many class lists, and a sample of the negative ones."""

    inputs: Tensor  # [cells, F]
    labels: Tensor  # [cells]
    multiplicities: Tensor  # [cells]: how many cells each stands for
    class_indices: Tensor  # [cells]
    positive_counts: Tensor  # [classes]
    class_weights: Tensor  # [classes], summing to 1

    @staticmethod
    def from_examples(examples: Iterable[Examples]) -> Cells:
        generator, parts, class_count = torch.Generator().manual_seed(0), [], 0
        for inputs, labels, sampling_rates, weights in examples:
            rates = torch.where(labels, 1, sampling_rates)
            kept = torch.rand(labels.shape, generator=generator) < rates
            indices = class_count + kept.nonzero()[:, 1]
            parts.append(
                Cells(inputs[kept], labels[kept].float(), 1 / rates[kept], indices, labels.sum(0), weights)
            )
            class_count += len(weights)
        cells = Cells(*(torch.cat(field) for field in zip(*parts, strict=True)))
        return cells._replace(class_weights=cells.class_weights / cells.class_weights.sum())

    def count_tags(self, logits: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
        """Return each class's soft number of tags, and its soft F1."""
        tagged = (sharpness * logits).sigmoid() * self.multiplicities
        zeros = torch.zeros(len(self.positive_counts))
        tag_counts = zeros.index_add(0, self.class_indices, tagged)
        true_counts = zeros.index_add(0, self.class_indices, tagged * self.labels)
        return tag_counts, 2 * true_counts / (tag_counts + self.positive_counts + 1e-3)

    def compute_macro_f1(self, logits: Tensor, sharpness: float) -> Tensor:
        """Return the weighted mean of the soft F1, which includes the classes without positives."""
        tag_counts, f1 = self.count_tags(logits, sharpness)
        f1 = torch.where(self.positive_counts > 0, f1, FALSE_TAG_COUNT / (tag_counts + FALSE_TAG_COUNT))
        return f1 @ self.class_weights

    def compute_cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the cross-entropy, with each class normalized by its number of positives."""
        counts = torch.where(self.positive_counts > 0, self.positive_counts + 3, FALSE_TAG_COUNT)
        weights = self.multiplicities * (self.class_weights / counts)[self.class_indices]
        return binary_cross_entropy_with_logits(logits, self.labels, weights, reduction="sum")


def fit_network(examples: Iterable[Examples], ranking_weight: float) -> Tensors:
    """Return the constants of `compute_logits`: the mean of a few small networks, merged into one.

    `ranking_weight` is set after the fit, which would otherwise cancel it. It shrinks the network toward the
    ridge score, whose ranking carries over to new domains better.
    """
    cells = Cells.from_examples(examples)
    width = cells.inputs.shape[1] - len(SINGLE_LABEL_START) - 1
    mean, std = cells.inputs[:, :width].mean(0), cells.inputs[:, :width].std(0) + 1e-6
    networks = []
    for seed in range(ENSEMBLE_SIZE):
        torch.manual_seed(seed)
        # Noise that a class's cells share keeps the network from identifying the class.
        noise = INPUT_NOISE * torch.randn(len(cells.positive_counts), width)[cells.class_indices]
        standardized = (cells.inputs[:, :width] - mean) / std + noise
        inputs = torch.cat([standardized, cells.inputs[:, width:]], 1)
        networks.append(_fit_single_network(cells._replace(inputs=inputs), width))
    merged = _merge_networks(networks)
    network = merged | {
        "ranking_weight": torch.tensor(ranking_weight),
        "direct": merged["direct"] / std,
        "bias": merged["bias"] - merged["direct"] @ (mean / std),
        "hidden": merged["hidden"] / std[:, None],
        "hidden_bias": merged["hidden_bias"] - (mean / std) @ merged["hidden"],
    }
    return _refit_margin_bias(network, cells)


def fit_gate(
    examples: Sequence[Examples], class_features: Tensor, absent_weights: Tensor, penalty: float
) -> Tensors:
    """Return the constants of `compute_gate` that trade macro-F1 against the tags of absent classes.

    Args:
        examples: Each cell's inputs are its logits before and after adaptation.
        class_features: The gate's inputs [classes, G] for the classes of all `examples`.
        absent_weights: The weight [classes] of one tag; 0 for a class that occurs in its collection.
        penalty: The macro-F1 that doubling the weighted tags of absent classes must gain.
    """
    cells = Cells.from_examples(examples)
    before, after = cells.inputs.T
    mean, std = class_features.mean(0), class_features.std(0) + 1e-6
    standardized = (class_features - mean) / std
    absent_tags_before = cells.count_tags(before, 3)[0] @ absent_weights

    def compute_loss(constants: Tensors) -> Tensor:
        gate = compute_gate(constants, standardized)[cells.class_indices]
        tag_counts, f1 = cells.count_tags(before + gate * (after - before), 3)
        decay = GATE_WEIGHT_DECAY * constants["gate_weights"].square().sum()
        return penalty * (tag_counts @ absent_weights) / absent_tags_before - f1 @ cells.class_weights + decay

    gate = _minimize({"gate_weights": torch.zeros(len(mean)), "gate_bias": torch.zeros(())}, compute_loss)
    weights = gate["gate_weights"] / std
    return {"gate_weights": weights, "gate_bias": gate["gate_bias"] - weights @ mean}


def _fit_single_network(cells: Cells, width: int) -> Tensors:
    """Maximize a soft macro-F1, with a likelihood that keeps the probabilities meaningful."""
    start = {
        "direct": torch.zeros(width),
        "bias": torch.zeros(()),
        "hidden": 0.2 * torch.randn(width, HIDDEN_SIZE),
        "hidden_bias": torch.zeros(HIDDEN_SIZE),
        "output": 0.1 * torch.randn(HIDDEN_SIZE),
        "single_label": SINGLE_LABEL_START.clone(),
        "single_label_bias": torch.zeros(2),
        "class_offsets": torch.zeros(len(cells.positive_counts)),  # free, for the ranking loss
    }

    def compute_loss(network: Tensors) -> Tensor:
        logits = compute_logits(network | {"ranking_weight": torch.zeros(())}, cells.inputs)
        offsets = 10 * network["class_offsets"][cells.class_indices]
        return (
            LIKELIHOOD_WEIGHT * cells.compute_cross_entropy(logits)
            + RANKING_WEIGHT * cells.compute_cross_entropy(logits + offsets)
            - cells.compute_macro_f1(logits, 2)
            + WEIGHT_DECAY * (network["hidden"].square().sum() + network["output"].square().sum())
            + LINEAR_WEIGHT_DECAY * network["direct"].square().sum()
            + SINGLE_LABEL_DECAY * (network["single_label"] - SINGLE_LABEL_START).square().sum()
        )

    return _minimize(start, compute_loss)


def _refit_margin_bias(network: Tensors, cells: Cells) -> Tensors:
    """Refit the bias of the single-label branch's first condition for a nearly exact F1.

    The soft F1 counts each close runner-up as part of a false tag, so it demands too large a margin.
    """

    def shift_bias(parameters: Tensors) -> Tensors:
        shift = parameters["shift"] * torch.tensor([1.0, 0.0])
        return network | {"single_label_bias": network["single_label_bias"] + shift}

    def compute_loss(parameters: Tensors) -> Tensor:
        return -cells.compute_macro_f1(compute_logits(shift_bias(parameters), cells.inputs), 10)

    return shift_bias(_minimize({"shift": torch.zeros(())}, compute_loss))


def _merge_networks(networks: Sequence[Tensors]) -> Tensors:
    """Concatenate the hidden layers, and average everything else."""
    merged = {}
    for name in ("direct", "bias", "single_label", "single_label_bias"):
        merged[name] = torch.stack([network[name] for network in networks]).mean(0)
    for name in ("hidden", "hidden_bias", "output"):
        merged[name] = torch.cat([network[name] for network in networks], -1)
    return merged | {"output": merged["output"] / len(networks)}


def _minimize(start: Tensors, compute_loss: Callable[[Tensors], Tensor]) -> Tensors:
    parameters = [tensor.requires_grad_() for tensor in start.values()]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=STEP_COUNT, history_size=20, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(start)
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return {name: tensor.detach() for name, tensor in start.items()}
