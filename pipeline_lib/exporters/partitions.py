"""Writes tags as partitioned Parquet: a directory or an S3 prefix with one part for each slice of the files.

A part's name is a hash of everything that determines its rows, and parts are written atomically. So a rerun
reuses exactly the parts that are still valid. There is no manifest, because Parquet readers would fail on it.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline_lib.errors import InputError
from pipeline_lib.exporters.tables import open_parquet_writer
from pipeline_lib.library.slices import compute_slice_signature, split_into_slices
from pipeline_lib.photos import PhotoError, escape_undecodable_bytes
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store import s3
from pipeline_lib.store.code_hashes import compute_code_hash

if TYPE_CHECKING:  # these are slow to import, and outputs are validated before that
    import pyarrow as pa

    from pipeline_lib.library.file_tagger import FileTagger
    from pipeline_lib.library.predictor import TaggedImage

PART_NAME = re.compile(r"part-[0-9a-f]{32}\.parquet")
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")  # left by a process that was killed while writing
SUCCESS_NAME = "_SUCCESS"  # an empty file that marks a complete output, as in Hadoop and Spark
DELETION_THREADS = 8


class Part(NamedTuple):
    """The result of one slice. A part without images has no file."""

    name: str
    image_count: int
    errors: list[str]


def is_partitioned_location(location: str) -> bool:
    """Return whether `location` ends with a separator or is an existing directory."""
    return location.endswith(("/", os.sep)) or Path(location).is_dir()


class PartitionedOutput:
    """A directory or an s3:// prefix of parts. Files with other names are never changed."""

    def __init__(self, location: str) -> None:
        self._is_remote = s3.is_remote(location)
        self._directory = location.rstrip("/") if self._is_remote else str(Path(location).absolute())

    def validate(self, *, force: bool) -> None:
        """Raise an InputError unless the directory is new, empty or an earlier output, or `force` is set."""
        if not self._is_remote and os.path.lexists(self._directory) and not Path(self._directory).is_dir():
            raise InputError(f"--output {self._directory} is not a directory")
        names = [name for name in self._list_names() if name != SUCCESS_NAME and not name.startswith(".")]
        if names and not force and not any(map(PART_NAME.fullmatch, names)):
            raise InputError(
                f"{self._directory} has files, and is not partitioned Parquet that wordsight wrote: "
                "name another directory, or write beside those files with --force"
            )

    def write_parts(self, file_tagger: FileTagger, files: Iterable[ImageFile]) -> Iterator[Part]:
        """Write and yield the part of each slice of `files`, on the cluster's workers if one is set.

        The parts of earlier runs are deleted after the last part, unless no image could be tagged.
        """
        if not self._is_remote:
            Path(self._directory).mkdir(parents=True, exist_ok=True)
        initial_names = self._list_names()
        self._delete_files(initial_names & {SUCCESS_NAME})
        part_names = set()
        for part in file_tagger.map_jobs(self._write_part, split_into_slices(files)):
            if part.image_count:
                part_names.add(part.name)
            yield part
        if part_names:
            self._commit_parts(part_names, set(filter(TEMPORARY_NAME.fullmatch, initial_names)))
        elif SUCCESS_NAME in initial_names:
            self._write_success_marker()

    def _write_part(self, file_tagger: FileTagger, files: list[ImageFile]) -> Part:
        """Tag the files that the slice's part lacks: all of them, or those that failed in an earlier run."""
        if not self._is_remote and not Path(self._directory).is_dir():
            raise InputError(f"{self._directory} does not exist: all nodes must share the output directory")
        answers = {file.path: file_tagger.answers.get(file.location) for file in files}
        name = _compute_part_name(file_tagger, files, list(answers.values()))
        table = self._read_part(name)
        written_paths = [] if table is None else table["path"].to_pylist()
        written_path_set = set(written_paths)
        missing = [file for file in files if escape_undecodable_bytes(file.path) not in written_path_set]
        images, errors = [], []
        for prediction in file_tagger.predict_slice(missing):
            result = file_tagger.apply_rule(prediction, answers[prediction.path])
            if isinstance(result, PhotoError):
                errors.append(str(result))
            else:
                images.append(result)
        if images:
            with s3.write_location(self._get_location(name)) as temporary_path:
                _write_rows(temporary_path, table, images)
        return Part(name, len(written_paths) + len(images), errors)

    def _read_part(self, name: str) -> pa.Table | None:
        """Return None if the part is missing or corrupt."""
        import pyarrow as pa

        with s3.fetch_existing_file(self._get_location(name)) as path:
            if path is None:
                return None
            try:
                return _read_table(path)
            except pa.ArrowException, OSError:
                return None

    def _commit_parts(self, part_names: set[str], abandoned_names: set[str]) -> None:
        """Delete the stale parts and `abandoned_names`, and mark the output as complete."""
        names = self._list_names()
        if part_names <= names:
            self._delete_files(names & {SUCCESS_NAME})  # that of a concurrent run
            self._delete_files(set(filter(PART_NAME.fullmatch, names)) - part_names | abandoned_names)
            names = self._list_names()
        if not part_names <= names:
            raise InputError(
                f"{self._directory} lacks {len(part_names - names)} of {len(part_names)} parts: check that "
                "all nodes share it and that no other run writes to it, then repeat the command"
            )
        self._write_success_marker()

    def _write_success_marker(self) -> None:
        with s3.write_location(self._get_location(SUCCESS_NAME)) as temporary_path:
            temporary_path.touch()

    def _get_location(self, name: str) -> str:
        return f"{self._directory}/{name}"

    def _list_names(self) -> set[str]:
        if self._is_remote:
            prefix = self._get_location("")
            return {url.removeprefix(prefix) for url, _ in s3.list_objects(prefix) if url != prefix}
        directory = Path(self._directory)
        return {path.name for path in directory.iterdir()} if directory.is_dir() else set()

    def _delete_files(self, names: Iterable[str]) -> None:
        locations = map(self._get_location, names)
        if self._is_remote:
            with ThreadPoolExecutor(DELETION_THREADS) as pool:
                list(pool.map(s3.delete_object, locations))
        else:
            for location in locations:
                Path(location).unlink(missing_ok=True)


def _compute_part_name(
    file_tagger: FileTagger, files: list[ImageFile], answers: list[dict[int, bool]]
) -> str:
    """The code hash covers the tag rule and the writer."""
    rule = file_tagger.rule
    inputs = (
        compute_code_hash(__file__),
        file_tagger.tagger.identity,
        rule.thresholds.tolist(),
        rule.top,
        compute_slice_signature(files),
        [sorted(image_answers.items()) for image_answers in answers],
    )
    return f"part-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.parquet"


def _write_rows(path: Path, earlier_rows: pa.Table | None, images: list[TaggedImage]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_parquet_writer(path) as write_image:
        for image in images:
            write_image(image)
    if earlier_rows is not None:
        pq.write_table(pa.concat_tables([earlier_rows, _read_table(path)]), path)


def _read_table(path: Path) -> pa.Table:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        return pq.ParquetFile(file).read()
