"""The speed of prompt training and concept attention, compared with the papers' own procedures."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.encoders import load_stock_model, read_evaluation_images
from benchmarks.harness import Row, add_speed_ratios, read_project_section, run_isolated, time_call
from pipeline_lib.backbones.features import Features, unit
from pipeline_lib.backbones.weights import compute_checksum
from pipeline_lib.methods import concept
from pipeline_lib.methods.registry import get_method
from pipeline_lib.methods.scorer import Scorer
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.store.shards import Shards
from pipeline_lib.tagger.tagger import Tagger
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.vocabulary.vocabulary import Vocabulary

PAPER_STEPS = (40 * 500_000 + 20 * 200_000) / 512  # both stages: epochs × texts, at 512 texts a step


def time_paper_training(project):
    """Extrapolate the image encoder's time alone from steps on 8 prompts, with open_clip in float32."""
    model, pixels = load_stock_model(project)[0], torch.randn(8, 3, 224, 224, requires_grad=True)
    step = min(time_call(lambda: model.encode_image(pixels).sum().backward())[1] for _ in range(3))
    classes = len(Vocabulary.load(Path(project) / "data/inputs/classes.json"))
    return {"contender": "the paper's schedule, extrapolated", "seconds": step * classes / 8 * PAPER_STEPS}


def time_wordsight_training(project):
    """Time both stages of TAI++ with the project's parameters."""
    project = Path(project)
    backbone = read_project_section(project, "backbone")
    vocabulary = Vocabulary.load(project / "data/inputs/classes.json")
    corpus = Corpus(Shards(project / "data/features/texts", compute_checksum(backbone)), len(vocabulary))
    tensors, seconds = {}, 0.0
    for name, extra in (("pvp", {}), ("tai_pp", {"lambda": read_project_section(project, "lambda")})):
        method = get_method(name)
        params = method.Params(**read_project_section(project, name), **extra)
        with tempfile.TemporaryDirectory() as cache:
            data = TrainingData(
                backbone, vocabulary, corpus, 0, Path(cache), Path(cache) / "checkpoint", tensors
            )
            tensors, stage_seconds = time_call(partial(method.learn, data, params))
        seconds += stage_seconds
    return {"contender": "wordsight", "seconds": seconds}


def measure_training(project: Path) -> list[Row]:
    wordsight_row, paper = (
        run_isolated(time_wordsight_training, project),
        run_isolated(time_paper_training, project),
    )
    return [wordsight_row, paper | {"first row is faster by": paper["seconds"] / wordsight_row["seconds"]}]


def compute_literal_attention(bank, queries, scale, sizes):
    """Compute Eq. 2-3 as written, with a tensor of vectors at every level."""
    v = bank.view(sizes[0], -1, bank.shape[1])
    v = torch.einsum("qmg,mgd->qgd", (scale * torch.einsum("qd,mgd->qmg", queries, v)).softmax(1), v)
    for size in sizes[1:]:
        v = v.unflatten(1, (size, -1))
        v = torch.einsum("qmg,qmgd->qgd", (scale * torch.einsum("qd,qmgd->qmg", queries, v)).softmax(1), v)
    return unit(v[:, 0])


def measure_attention(project: Path, image_count: int = 32) -> list[Row]:
    encoder, paths = (
        Tagger.load(project / "models/tagger").encoder,
        read_evaluation_images(project, image_count)[0],
    )
    scorer = Scorer.load(project / "models/methods/concept", encoder.checksum)
    list(encoder.encode_images(paths[:4]))
    features, encoding = time_call(lambda: Features.concat(list(encoder.encode_images(paths))))
    stored = scorer.tensors
    bank = stored["mean"] + stored["bank"].float() @ stored["axes"].T
    sizes = concept.compute_group_sizes(len(bank), 3)
    bank = bank[torch.arange(torch.Size(sizes).numel()) % len(bank)]
    queries = torch.cat([features.pooled[:, None], features.regions], 1)
    scorer.compute_totals(features[:2])
    seconds = {
        "wordsight": time_call(lambda: scorer.compute_totals(features))[1],
        "Eq. 2-3 as written": time_call(
            lambda: [compute_literal_attention(bank, q, 40, sizes) for q in queries]
        )[1],
    }
    rows = [
        {"contender": name, "images/s": image_count / duration, "added to encoding": duration / encoding}
        for name, duration in seconds.items()
    ]
    return add_speed_ratios(rows, "images/s")
