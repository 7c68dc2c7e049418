"""The stage `read_classes`."""

from pathlib import Path

from pipeline_lib.captions.templates import get_language
from pipeline_lib.projects.steps.context import read_param
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.vocabulary import Language


def write_vocabulary(output_file: Path) -> None:
    """Convert the user's class list to the JSON file that all other stages read."""
    language = read_param("language", Language)
    get_language(language)  # raises an InputError for an unknown code
    vocabulary = read_class_list(read_param("classes", Path), language)
    one_of, exactly_one = read_param("one_of", bool), read_param("exactly_one", bool, default=False)
    vocabulary.with_options(one_of=one_of, exactly_one=exactly_one).save(output_file)
