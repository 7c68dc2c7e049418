"""The stage `nouns`."""

from functools import partial
from pathlib import Path

from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.captions.corpus import NounsParams, build_corpus, summarize_corpus
from pipeline_lib.captions.user_captions import CaptionsParams, read_captions
from pipeline_lib.errors import format_truncated_list
from pipeline_lib.projects.steps.context import get_project_cache_directory, read_param
from pipeline_lib.store.records import read_frame, write_frame, write_json
from pipeline_lib.training.corpus import embed_texts
from pipeline_lib.training.reference_embeddings import ReferenceEmbeddings
from pipeline_lib.training.word_senses import filter_captions_by_sense
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def write_labelled_captions(
    *,
    classes_file: Path,
    judged_file: Path,
    eval_manifest_file: Path,
    output_file: Path,
    rejected_file: Path,
    metrics_file: Path,
) -> None:
    """Label the generated and user captions with the noun filter, and add template captions.

    User captions of the images in `eval_manifest_file` are excluded.
    """
    vocabulary = Vocabulary.load(classes_file).positive
    eval_ids = _read_eval_ids(eval_manifest_file)
    user_captions = read_captions(read_param("captions", CaptionsParams).path, eval_ids)
    params, seed = read_param("nouns", NounsParams), read_param("seed", int)
    captions, rejected = build_corpus(vocabulary, read_frame(judged_file), user_captions, params, seed)
    if "llm" in captions["source"]:
        backbone = read_param("backbone", str)
        embed = partial(embed_texts, TextEncoder(backbone, tokens=True), cache=get_project_cache_directory())
        captions = filter_captions_by_sense(captions, vocabulary, ReferenceEmbeddings.load(backbone), embed)
    write_frame(output_file, captions)
    write_frame(rejected_file, rejected)
    counts = summarize_corpus(vocabulary, captions, rejected)
    write_json(metrics_file, counts)
    if counts["short_of_text"]:
        names = format_truncated_list(counts["short_of_text"], 20)
        print(f"These classes have few or no captions, so they are learned from their names: {names}")


def _read_eval_ids(manifest_file: Path) -> list[str]:
    if not manifest_file.exists():
        return []
    manifest = read_frame(manifest_file)
    return [*manifest["id"], *manifest["path"]]
