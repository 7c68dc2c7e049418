"""Validates the output options of `wordsight tag`, and opens their exporters."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple

from tqdm.contrib import DummyTqdmFile

from pipeline_lib.errors import InputError
from pipeline_lib.exporters import directories, label_studio, question_list, tables
from pipeline_lib.exporters.output_directory import OutputDirectory
from pipeline_lib.exporters.partitions import PartitionedOutput, is_partitioned_location
from pipeline_lib.exporters.uncertain_tags import open_uncertain_writer
from pipeline_lib.store.s3 import check_output_location, is_remote

if TYPE_CHECKING:
    from pipeline_lib.calibration.thresholds import TagRule


class _FileType(NamedTuple):
    option: str
    suffixes: tuple[str, ...]
    description: str
    is_own_output: Callable[[Path], bool]


TAG_FILE = _FileType("--output", (".csv", ".jsonl", ".parquet"), "a file of tags", tables.is_tag_file)
SCORE_FILE = _FileType("--scores", (".csv",), "a file of scores", tables.is_score_file)
UNCERTAIN_FILE = _FileType("--uncertain", (".csv",), "a question list", question_list.is_issue_file)
TASK_FILE = _FileType("--label-studio", (".json",), "a file of predictions", label_studio.is_task_file)
INTERFACE_FILE = _FileType("--label-studio", (".xml",), "an interface", label_studio.is_interface_file)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The requested outputs. A location is a path or an s3:// URL."""

    stdout_format: str | None
    tags_location: str | None
    scores_location: str | None
    uncertain_location: str | None
    tasks_location: str | None
    imagefolder_directory: Path | None
    links_directory: Path | None
    write_sidecars: bool

    def get_partitioned_output(self) -> PartitionedOutput | None:
        """Return the output of `--output DIR/`, or None if the option names no directory."""
        if self.tags_location and is_partitioned_location(self.tags_location):
            return PartitionedOutput(self.tags_location)
        return None

    def validate(self, image_locations: list[str], *, force: bool) -> None:
        """Raise an InputError if any output cannot be written."""
        if partitioned_output := self.get_partitioned_output():
            if any(value for name, value in vars(self).items() if name != "tags_location"):
                raise InputError(
                    f"--output {self.tags_location} is a directory, which must be the only output"
                )
            partitioned_output.validate(force=force)
            return
        self._check_distinct_locations()
        for file_type, location in self._list_files():
            # A mistake such as `--scores *.jpg` must not overwrite an image, even with --force.
            if PurePath(location).suffix.lower() not in file_type.suffixes:
                suffixes = " or ".join(file_type.suffixes)
                raise InputError(f"{file_type.option} {location}: the name must end in {suffixes}")
            check_output_location(location, file_type.description, file_type.is_own_output, force=force)
        for option, path, kind in self._list_directories():
            if path.parts[:1] == ("s3:",):
                raise InputError(f"{option} requires a local directory, not an s3:// URL")
            OutputDirectory(path, kind)  # the constructor validates the directory
        needs_local_images = self.write_sidecars or self.imagefolder_directory or self.links_directory
        if needs_local_images and any(map(is_remote, image_locations)):
            raise InputError("--xmp, --imagefolder and --links require local images, not s3:// URLs")

    def open_writers(self, rule: TagRule, stack: ExitStack) -> list[tables.TagWriter]:
        """Open all outputs except sidecars. They replace earlier ones if `stack` closes without an error."""
        classes, contexts = rule.vocabulary.names, []
        if self.tags_location:
            contexts.append(tables.open_tag_writer(self.tags_location))
        if self.scores_location:
            contexts.append(tables.open_score_writer(self.scores_location, classes))
        if self.uncertain_location:
            contexts.append(open_uncertain_writer(self.uncertain_location, rule))
        if self.tasks_location:
            contexts.append(label_studio.open_task_writer(self.tasks_location, classes))
        if self.imagefolder_directory:
            directory = OutputDirectory(self.imagefolder_directory, directories.IMAGEFOLDER_KIND)
            contexts.append(directories.open_imagefolder_writer(directory))
        if self.links_directory:
            directory = OutputDirectory(self.links_directory, directories.LINKS_KIND)
            contexts.append(directories.open_link_writer(directory, classes))
        writers = [stack.enter_context(context) for context in contexts]
        if self.stdout_format or not self.tags_location:
            writers.append(self._create_stdout_writer())
        return writers

    def _create_stdout_writer(self) -> tables.TagWriter:
        is_terminal = sys.stdout.isatty()
        format_name = self.stdout_format or ("table" if is_terminal else "csv")
        if format_name != "table":
            sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        stream = DummyTqdmFile(sys.stdout) if is_terminal else sys.stdout  # prints above the progress bar
        return tables.TEXT_FORMATS[format_name](stream)

    def _list_files(self) -> list[tuple[_FileType, str]]:
        files = [
            (TAG_FILE, self.tags_location),
            (SCORE_FILE, self.scores_location),
            (UNCERTAIN_FILE, self.uncertain_location),
            (TASK_FILE, self.tasks_location),
        ]
        if self.tasks_location:
            files.append((INTERFACE_FILE, label_studio.get_interface_location(self.tasks_location)))
        return [(file_type, location) for file_type, location in files if location is not None]

    def _list_directories(self) -> list[tuple[str, Path, str]]:
        """Return the option, the path and the kind of each output directory."""
        outputs = [
            ("--imagefolder", self.imagefolder_directory, directories.IMAGEFOLDER_KIND),
            ("--links", self.links_directory, directories.LINKS_KIND),
        ]
        return [(option, path, kind) for option, path, kind in outputs if path]

    def _check_distinct_locations(self) -> None:
        locations = [(file_type.option, location) for file_type, location in self._list_files()]
        locations += [(option, str(path)) for option, path, _ in self._list_directories()]
        option_by_path: dict[Path, str] = {}
        for option, location in locations:
            first_option = option_by_path.setdefault(Path(location).resolve(), option)
            if first_option != option:
                raise InputError(f"{first_option} and {option} both name {location}")
