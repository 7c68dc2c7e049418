"""Run jobs on the Ray cluster whose address is in WORDSIGHT_RAY.

A job runs the same function with or without a cluster, so the address is not a DVC parameter and this
module is in no stage's fingerprint. wordsight only joins a cluster and never starts one.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import batched, chain, islice
from typing import Any

from pipeline_lib.backbones.versions import get_image_version_hash, get_text_version_hash
from pipeline_lib.device import get_image_precision
from pipeline_lib.errors import InputError
from pipeline_lib.store.cache import is_cache_temporary, use_temporary_cache

type EncodeFunction[Item] = Callable[[Sequence[Item]], Iterable[list[bytes]]]

MAX_ATTEMPTS = 5  # of one job, or of starting one worker
MAX_QUEUED_JOBS_PER_WORKER = 4  # bounds the results that wait for an earlier job

log = logging.getLogger(__name__)


def get_cluster_address() -> str | None:
    return os.environ.get("WORDSIGHT_RAY") or None


def distribute_encoding[Item](encode: EncodeFunction[Item], items_per_job: int) -> EncodeFunction[Item]:
    """Return a function that runs `encode` on the cluster, or `encode` itself if no cluster is set."""
    if not get_cluster_address():
        return encode
    return lambda items: map_batched_jobs(encode, batched(items, items_per_job, strict=False))


def map_batched_jobs[Job, Row](
    run_job: Callable[[Job], Iterable[list[Row]]], jobs: Iterable[Job]
) -> Iterator[list[Row]]:
    """Like `map_jobs`, for a `run_job` that yields its rows in batches. Yield all rows of each job."""
    return map_jobs(lambda job: list(chain.from_iterable(run_job(job))), jobs)


def map_jobs[Job, Result](run_job: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Run `jobs` on the cluster, lazily and in constant memory.

    The workers reserve the whole cluster until the iterator ends, so `jobs` must not use the cluster.

    Args:
        run_job: Each worker receives it once, so a model that it loads stays loaded. It must be idempotent,
            because the job of a worker that dies is retried.
        jobs: The arguments of `run_job`.

    Yields:
        The results, in the order of `jobs`.

    Raises:
        InputError: The cluster is unreachable, or a worker has other versions or cannot read its input.
    """
    remaining_jobs = iter(jobs)
    for first_job in remaining_jobs:  # so that an empty input needs no connection
        with closing(_WorkerPool(_connect_to_ray(), run_job)) as pool:
            yield from pool.map(chain([first_job], remaining_jobs))


def check_worker_version(subject: str, worker_version: str, driver_version: str) -> None:
    """Raise an InputError if the versions differ: a worker's results are stored under the driver's keys."""
    if worker_version != driver_version:
        raise InputError(
            f"its {subject} version is {worker_version}, but the driver's is {driver_version}: "
            "install the same versions of wordsight and its dependencies on every node"
        )


class _Worker:
    """A Ray actor."""

    def __init__(self, run_job: Callable[[Any], Any], driver_version: str, has_temporary_cache: bool) -> None:
        self._run_job, self._has_temporary_cache = run_job, has_temporary_cache
        self._driver_version, self._version = driver_version, _get_encoder_version(get_image_precision())

    def confirm_start(self) -> None:
        """Do nothing. The call returns when the cluster has started this worker."""

    def run_job(self, job: Any) -> Any:
        """Return the result or an InputError. If it were raised, Ray would wrap it in two tracebacks."""
        try:
            check_worker_version("encoder", self._version, self._driver_version)
            # One temporary cache per job, because a worker is killed without a chance to clean up.
            with use_temporary_cache() if self._has_temporary_cache else nullcontext():
                return self._run_job(job)
        except (InputError, OSError) as error:
            return InputError(f"on a Ray worker: {error}")


@dataclass
class _Task:
    """A job, or the start of a worker."""

    job: Any = None
    is_start: bool = False
    failure_count: int = 0
    is_finished: bool = False
    result: Any = None


class _WorkerPool:
    """Gives each job to an idle worker, and replaces the workers that die.

    `ray.util.ActorPool` would also give jobs to a worker that waits for resources, and does not retry.
    """

    def __init__(self, ray: Any, run_job: Callable[[Any], Any]) -> None:
        precision = get_image_precision()
        resources, self._max_worker_count = _plan_workers(_get_node_resources(ray, precision))
        environment = {
            "WORDSIGHT_PRECISION": precision,
            "WORDSIGHT_RAY": "",  # a worker must not distribute its job again
            "PYTHON_CPU_COUNT": str(max(1, int(resources["num_cpus"]))),  # sizes the thread pools
        }
        self._ray = ray
        self._worker_type = ray.remote(_Worker).options(runtime_env={"env_vars": environment}, **resources)
        self._worker_arguments = ray.put(run_job), _get_encoder_version(precision), is_cache_temporary()
        self._idle_workers: list[Any] = []
        self._unassigned_tasks: deque[_Task] = deque()
        self._running: dict[Any, tuple[Any, _Task]] = {}  # the worker and the task, by Ray's object reference

    def close(self) -> None:
        if self._ray.is_initialized():
            for worker in [*self._idle_workers, *(worker for worker, _ in self._running.values())]:
                self._ray.kill(worker)

    def map(self, jobs: Iterator[Any]) -> Iterator[Any]:
        max_queue_length = MAX_QUEUED_JOBS_PER_WORKER * self._max_worker_count
        queue = deque(map(_Task, islice(jobs, self._max_worker_count)))  # not yet yielded, in order
        self._unassigned_tasks.extend(queue)
        for _ in queue:
            self._start_worker(_Task(is_start=True))
        while True:
            for task in map(_Task, islice(jobs, max_queue_length - len(queue))):
                queue.append(task)
                self._unassigned_tasks.append(task)
            if not queue:
                return
            self._assign_tasks()
            if queue[0].is_finished:
                yield queue.popleft().result
            else:
                self._wait_for_task()

    def _start_worker(self, task: _Task) -> None:
        worker = self._worker_type.remote(*self._worker_arguments)
        self._running[worker.confirm_start.remote()] = worker, task

    def _assign_tasks(self) -> None:
        while self._idle_workers and self._unassigned_tasks:
            worker, task = self._idle_workers.pop(), self._unassigned_tasks.popleft()
            self._running[worker.run_job.remote(task.job)] = worker, task

    def _wait_for_task(self) -> None:
        (reference,), _ = self._ray.wait(list(self._running))
        worker, task = self._running.pop(reference)
        self._idle_workers.append(worker)
        try:
            task.result = self._ray.get(reference)
        except self._ray.exceptions.RayTaskError:  # a bug, which a retry would repeat
            raise
        except self._ray.exceptions.RayError as error:
            self._ray.kill(self._idle_workers.pop())
            self._retry_task(task, error)
            return
        if isinstance(task.result, InputError):
            raise task.result
        task.is_finished = True

    def _retry_task(self, task: _Task, error: Exception) -> None:
        """Replace the worker that died during `task`."""
        task.failure_count += 1
        if task.failure_count == MAX_ATTEMPTS:
            step = "while starting" if task.is_start else "on the same job"
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{MAX_ATTEMPTS} Ray workers died {step}: {cause}") from None
        if task.is_start:
            self._start_worker(task)
        else:
            self._unassigned_tasks.appendleft(task)
            self._start_worker(_Task(is_start=True))


def _get_encoder_version(precision: str) -> str:
    return f"{get_image_version_hash(precision)}-{get_text_version_hash()}"


def _get_node_resources(ray: Any, precision: str) -> list[dict[str, float]]:
    """Return the resources of each live node with a CPU, without the GPUs if `precision` cannot use them."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if precision == "int8" and any(node.get("GPU") for node in nodes):
        log.warning("int8 runs only on CPUs: set WORDSIGHT_PRECISION=bf16 here to use the cluster's GPUs")
        return [{"CPU": node["CPU"]} for node in nodes]
    return nodes


def _plan_workers(nodes: list[dict[str, float]]) -> tuple[dict[str, float], int]:
    """Return one worker's resources and the worker count: one per GPU, or else one per node."""
    if not nodes:
        raise InputError(f"the Ray cluster at {get_cluster_address()} has no node with a CPU")
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if gpu_nodes:
        cpu_count = min(node["CPU"] // node["GPU"] for node in gpu_nodes)
        return {"num_gpus": 1, "num_cpus": cpu_count}, int(sum(node["GPU"] for node in gpu_nodes))
    cpu_count = min(node["CPU"] for node in nodes)
    return {"num_cpus": cpu_count}, int(sum(node["CPU"] // cpu_count for node in nodes))


def _connect_to_ray() -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("WORDSIGHT_RAY is set: install wordsight with its `ray` extra") from None
    address = get_cluster_address()
    if address == "local":  # Ray would start a new cluster
        raise InputError("WORDSIGHT_RAY is 'local': use `auto` or the HOST:PORT of a running Ray cluster")
    if not ray.is_initialized():
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"no Ray cluster at {address}: {str(error).splitlines()[0]}") from None
    return ray
