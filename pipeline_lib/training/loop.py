"""The training loop. Each step sets its own random seed, so a resumed run repeats the same steps."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Protocol

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from pipeline_lib.device import use_deterministic_gradients
from pipeline_lib.errors import InputError
from pipeline_lib.settings import Settings
from pipeline_lib.store.atomic import write_atomically

CHECKPOINT_INTERVAL_SECONDS = 20
SEED_STRIDE = 1_000_003  # between the step seeds of runs with consecutive seeds

Beta = Annotated[float, Field(ge=0, lt=1)]


class Schedule(Settings):
    """A method's `schedule` section in params.yaml."""

    optimizer: Literal["adam", "sgd"]
    steps: NonNegativeInt
    epochs: NonNegativeFloat | None  # overrides `steps`
    batch: PositiveInt
    betas: tuple[Beta, Beta] = (0.9, 0.999)  # Adam's; the first is also SGD's momentum

    def count_steps(self, example_count: int) -> int:
        """Return the number of training steps for a dataset of `example_count` examples."""
        if self.epochs is None:
            return self.steps
        return math.ceil(self.epochs * example_count / self.batch)


class TrainingRun(Protocol):
    """The attributes of `TrainingData` that `train` uses."""

    seed: int
    checkpoint: Path
    losses: dict[str, list[float]]


@use_deterministic_gradients()
def train(
    data: TrainingRun,
    rates: dict[nn.Module, float],
    losses: Callable[[int], dict[str, Tensor]],
    schedule: Schedule,
    steps: int,
) -> None:
    """Minimize the sum of `losses(step)` with cosine learning rate decay, then freeze the modules.

    Args:
        data: The `TrainingData` that the method received. Training resumes from `data.checkpoint` if that
            file exists, and appends each step's losses to `data.losses`.
        rates: The modules to train, each with its initial learning rate.
        losses: A function that returns the named scalar losses of a step.
        schedule: The optimizer's settings.
        steps: The total number of steps, usually `schedule.count_steps(...)`.

    Raises:
        InputError: The loss is not finite.
    """
    model = nn.ModuleList(rates)
    optimizer = _create_optimizer(rates, schedule)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, max(steps, 1))  # one period
    if data.checkpoint.exists():
        _load_checkpoint(data, model, optimizer)
    first_step = len(data.losses.get("loss", []))
    checkpoint_time = time.monotonic()
    for step in tqdm(range(first_step, steps), "training", steps, initial=first_step, disable=None):
        torch.manual_seed(data.seed * SEED_STRIDE + step)
        scheduler.step(step)
        terms = losses(step)
        total = torch.stack(list(terms.values())).sum()
        if not total.isfinite():
            raise InputError(f"the loss is not finite at step {step}: lower the learning rate")
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        for name, value in {"loss": total, **terms}.items():
            data.losses.setdefault(name, []).append(value.item())
        if time.monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
            _save_checkpoint(data, model, optimizer)
            checkpoint_time = time.monotonic()
    model.eval().requires_grad_(False)


def _create_optimizer(rates: dict[nn.Module, float], schedule: Schedule) -> torch.optim.Optimizer:
    groups = [{"params": list(module.parameters()), "lr": rate} for module, rate in rates.items()]
    if schedule.optimizer == "adam":
        return torch.optim.Adam(groups, betas=schedule.betas, fused=True)
    return torch.optim.SGD(groups, momentum=schedule.betas[0])


def _save_checkpoint(run: TrainingRun, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    tensors |= {f"losses/{name}": torch.tensor(values) for name, values in run.losses.items()}
    for parameter_index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{parameter_index}/{name}": value for name, value in state.items()}
    with write_atomically(run.checkpoint) as temporary_path:
        save_file({name: value.contiguous() for name, value in tensors.items()}, temporary_path)


def _load_checkpoint(run: TrainingRun, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    sections: dict[str, dict[str, Tensor]] = {}
    for key, value in load_file(run.checkpoint).items():
        section, name = key.split("/")
        sections.setdefault(section, {})[name] = value
    model.load_state_dict(sections.pop("model"))
    run.losses.update({name: values.tolist() for name, values in sections.pop("losses").items()})
    optimizer_state = {int(parameter_index): state for parameter_index, state in sections.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
