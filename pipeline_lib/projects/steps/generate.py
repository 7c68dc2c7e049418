"""The stage `generate`."""

from pathlib import Path

from pipeline_lib.captions.generation import GenerateParams, generate_captions
from pipeline_lib.llm.chat import LlmParams
from pipeline_lib.projects.steps.context import get_project_cache_directory, read_param
from pipeline_lib.store.records import write_frame, write_json
from pipeline_lib.vocabulary.vocabulary import Vocabulary


def write_generated_captions(classes_file: Path, output_file: Path, metrics_file: Path) -> None:
    """Generate captions for the classes with the LLM, and write them and the LLM's usage statistics."""
    vocabulary = Vocabulary.load(classes_file).positive
    caption_limit = read_param("nouns", dict).get("limit")
    params = read_param("generate", GenerateParams).with_caption_limit(caption_limit, len(vocabulary))
    llm_params, seed = read_param("llm", LlmParams), read_param("seed", int)
    captions, usage = generate_captions(vocabulary, params, llm_params, seed, get_project_cache_directory())
    write_frame(output_file, captions)
    write_json(metrics_file, usage)
