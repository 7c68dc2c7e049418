"""The stage `export`."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.calibration.reference_images import encode_reference_images
from pipeline_lib.datasets.image_set import read_labels
from pipeline_lib.datasets.protocols import ProtocolParams, apply_protocol
from pipeline_lib.device import get_image_precision, get_text_precision
from pipeline_lib.errors import InputError
from pipeline_lib.evaluation.tagger_calibration import calibrate_on_features
from pipeline_lib.methods.method_lists import MethodLists, require_methods
from pipeline_lib.methods.training_data import TrainingData
from pipeline_lib.projects.answers import fine_tune_on_answers
from pipeline_lib.projects.record import read_project_id
from pipeline_lib.projects.steps.context import get_project_cache_directory, read_param
from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.project_layout import ProjectLayout
from pipeline_lib.store.records import write_json
from pipeline_lib.store.shards import Shards
from pipeline_lib.tagger.builder import LabelledFeatures, LearnedScorers, TaggerParams, build_tagger
from pipeline_lib.training.corpus import Corpus
from pipeline_lib.training.image_shards import iter_feature_batches, load_features
from pipeline_lib.vocabulary.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def export_tagger(
    *,
    classes_file: Path,
    methods_directory: Path,
    features_directory: Path,
    output_directory: Path,
    weights_file: Path,
    precision_file: Path,
) -> None:
    """Build the project's tagger from its learned methods, its image sets and its answers, and save it.

    Also write each method's ensemble weight to `weights_file`, and the encoders' precision to
    `precision_file`.
    """
    params, seed = read_param("tagger", TaggerParams), read_param("seed", int)
    goal = params.thresholds.create_goal()
    if goal and not read_param("train", dict):
        raise InputError(
            "tagger.thresholds requires a `train` set: evaluation images never choose thresholds"
        )
    vocabulary = Vocabulary.load(classes_file)
    encoder = ImageEncoder.create(read_param("backbone", str), read_param("view", View))
    scorers = read_param("methods", MethodLists).load(methods_directory, encoder.checksum)
    require_methods(params.methods, list(scorers), "tagger.methods")
    reference = encode_reference_images(encoder, get_cache_directory())
    corpus = Corpus(Shards(features_directory / "texts", encoder.checksum), len(vocabulary.positive))
    data = TrainingData(encoder.backbone, vocabulary.positive, corpus, seed, get_project_cache_directory())
    learned = LearnedScorers([scorers[name] for name in params.methods], data, reference, params)

    unlabelled, labelled = None, None
    if read_param("unlabelled", dict):
        unlabelled = iter_feature_batches(Shards(features_directory / "unlabelled", encoder.checksum))
    if read_param("train", dict):
        labelled = _load_training_set(features_directory, vocabulary, encoder.checksum, seed)
    if goal and labelled:
        tagger = build_tagger(vocabulary, encoder, learned=learned, unlabelled=unlabelled)
        result = calibrate_on_features(tagger, labelled.features, labelled.labels.numpy(), goal, params.probe)
        log.info("\n".join(result.format_summary()))
        tagger = result.tagger
    else:
        tagger = build_tagger(vocabulary, encoder, learned=learned, unlabelled=unlabelled, labelled=labelled)
    tagger = fine_tune_on_answers(tagger, ProjectLayout.answers_table)

    replace(tagger, id=read_project_id(Path())).save(output_directory)
    write_json(precision_file, {"precision": {"images": get_image_precision(), "text": get_text_precision()}})
    weights = {name: params.compute_ensemble_weight(scorer, reference) for name, scorer in scorers.items()}
    write_json(weights_file, weights)


def _load_training_set(
    features_directory: Path, vocabulary: Vocabulary, backbone_checksum: str, seed: int
) -> LabelledFeatures:
    labels = read_labels(features_directory / "train_labels.parquet")
    rows, labels = apply_protocol(labels, vocabulary, read_param("protocol", ProtocolParams), seed)
    features = load_features(Shards(features_directory / "train", backbone_checksum), rows)
    return LabelledFeatures(features, torch.from_numpy(labels))
