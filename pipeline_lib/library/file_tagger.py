"""Tags image files with the predictor, a tag rule and the user's answers, here or on a cluster's workers."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline_lib.calibration.adaptation import MAX_ADAPTATION_IMAGES
from pipeline_lib.calibration.thresholds import TagRule
from pipeline_lib.errors import InputError
from pipeline_lib.library import cluster
from pipeline_lib.library.predictor import STORED_DTYPE, Prediction, Predictor, TaggedImage, select_tags
from pipeline_lib.library.slices import compute_slice_signature, split_into_slices
from pipeline_lib.photos import PhotoError, escape_undecodable_bytes
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.store.cache import Cache, get_cache_directory
from pipeline_lib.tagger.label_overrides import LabelOverrides
from pipeline_lib.tagger.tagger import Tagger


class _SliceJob(NamedTuple):
    """A record is a slice's signature followed by its probabilities [files, classes], NaN for a failure."""

    files: list[ImageFile]
    cache_key: str
    cached_record: bytes


class _SliceResult(NamedTuple):
    results: list[TaggedImage | PhotoError]
    cache_key: str
    new_record: bytes  # empty if the cached record is current


@dataclass
class FileTagger:
    """Everything that determines the tags of a file.

    Attributes:
        tagger: Computes the probabilities.
        rule: Selects the tags.
        answers: Override the tagger and the rule.
        feature_cache: As in `Predictor`.
        use_cache: As in `Predictor`.
        sample_cache: As in `Predictor`.
        encoded_count: The number of images that were encoded so far, here or on workers.
    """

    tagger: Tagger
    rule: TagRule
    answers: LabelOverrides
    feature_cache: Path | None = None
    use_cache: bool = True
    sample_cache: Path | None = None
    encoded_count: int = 0

    def tag_files(self, files: Iterable[ImageFile]) -> Iterator[TaggedImage | PhotoError]:
        """Yield each file's tags, or its error, in order and in constant memory.

        A cluster's workers do all the work, unless the features belong in this machine's cache. Then they
        only encode the files that this cache lacks.
        """
        if not cluster.get_cluster_address() or self.feature_cache:
            return self._tag_locally(files)
        remaining_files = iter(files)
        first_files = list(islice(remaining_files, MAX_ADAPTATION_IMAGES + 1))
        if self.sample_cache and len(first_files) <= MAX_ADAPTATION_IMAGES:  # the sample has all the files
            return self._tag_locally(first_files)
        return self._tag_on_cluster(chain(first_files, remaining_files))

    def map_jobs[Job, Result](
        self, run_job: Callable[[FileTagger, Job], Result], jobs: Iterable[Job]
    ) -> Iterator[Result]:
        """Yield `run_job(self, job)` for each job, in order. The cluster runs them if one is set."""
        if not cluster.get_cluster_address():
            yield from map(partial(run_job, self), jobs)
            return
        if self.feature_cache:
            raise InputError(
                "--feature-cache cannot be combined with --output DIR/ on a cluster, because the features "
                "stay on the workers: set WORDSIGHT_CACHE on each node instead"
            )
        # `replace` drops the tagger's cached properties, so that each worker computes its own `identity`.
        worker_copy = replace(self, tagger=replace(self.tagger), sample_cache=None)
        run_on_worker = partial(worker_copy._run_on_worker, run_job, self.tagger.identity)
        for result, encoded_count in cluster.map_jobs(run_on_worker, jobs):
            self.encoded_count += encoded_count
            yield result

    def predict_slice(self, files: Sequence[ImageFile]) -> list[Prediction]:
        """Return the predictions of `files`, computed in this process from any working directory."""
        predictions = list(self._predict_files(file._replace(path=file.location) for file in files))
        return [
            prediction._replace(path=file.path, error=_restore_path(prediction.error, file))
            for file, prediction in zip(files, predictions, strict=True)
        ]

    def apply_rule(self, prediction: Prediction, answers: dict[int, bool]) -> TaggedImage | PhotoError:
        """Select the tags of `prediction`, given the user's `answers` about its image."""
        if prediction.probabilities is None:
            return PhotoError(prediction.error)
        return select_tags(prediction.path, prediction.probabilities, self.rule, answers)

    def _predict_files(self, files: Iterable[ImageFile]) -> Iterator[Prediction]:
        with Predictor(
            self.tagger, self.feature_cache, use_cache=self.use_cache, sample_cache=self.sample_cache
        ) as predictor:
            yield from predictor.predict_files(files)
            self.encoded_count += predictor.encoded_count

    def _tag_locally(self, files: Iterable[ImageFile]) -> Iterator[TaggedImage | PhotoError]:
        for prediction in self._predict_files(files):
            yield self.apply_rule(prediction, self.answers.get(prediction.path))

    def _tag_on_cluster(self, files: Iterable[ImageFile]) -> Iterator[TaggedImage | PhotoError]:
        """Cache each slice's probabilities here, because a rerun may give the slice to another node."""
        with ExitStack() as stack:
            cache = None
            if self.use_cache:
                cache = stack.enter_context(Cache(get_cache_directory(), f"slices-{self.tagger.identity}"))
            jobs = (_create_job(file_slice, cache) for file_slice in split_into_slices(files))
            for result in self.map_jobs(FileTagger._tag_slice, jobs):
                if cache is not None and result.new_record:
                    cache.put([(result.cache_key, result.new_record)])
                yield from result.results

    def _run_on_worker[Job, Result](
        self, run_job: Callable[[FileTagger, Job], Result], driver_identity: str, job: Job
    ) -> tuple[Result, int]:
        """Return the job's result and the number of images that it encoded."""
        cluster.check_worker_version("tagger", self.tagger.identity, driver_identity)
        self.encoded_count = 0
        return run_job(self, job), self.encoded_count

    def _tag_slice(self, job: _SliceJob) -> _SliceResult:
        signature = compute_slice_signature(job.files).encode()
        probabilities = np.full((len(job.files), len(self.tagger.classes)), np.nan, STORED_DTYPE)
        if job.cached_record.startswith(signature):
            probabilities.flat = np.frombuffer(job.cached_record, STORED_DTYPE, offset=len(signature))
        predictions = [Prediction(file.path, row) for file, row in zip(job.files, probabilities, strict=True)]
        missing = np.flatnonzero(np.isnan(probabilities[:, 0])).tolist()
        for index, prediction in zip(
            missing, self.predict_slice([job.files[index] for index in missing]), strict=True
        ):
            predictions[index] = prediction
            if prediction.probabilities is not None:
                probabilities[index] = prediction.probabilities
        results = [
            self.apply_rule(prediction, self.answers.get(file.location))
            for file, prediction in zip(job.files, predictions, strict=True)
        ]
        record = signature + probabilities.tobytes()
        is_new = self.use_cache and record != job.cached_record
        return _SliceResult(results, job.cache_key, record if is_new else b"")


def _create_job(files: list[ImageFile], cache: Cache | None) -> _SliceJob:
    if cache is None:
        return _SliceJob(files, "", b"")
    cache_key = hashlib.sha256(ascii([file.location for file in files]).encode()).hexdigest()
    return _SliceJob(files, cache_key, cache.get(cache_key) or b"")


def _restore_path(error: str, file: ImageFile) -> str:
    """Return `error` with the file named as the user named it."""
    if not error:
        return error
    return error.replace(escape_undecodable_bytes(file.location), escape_undecodable_bytes(file.path), 1)
