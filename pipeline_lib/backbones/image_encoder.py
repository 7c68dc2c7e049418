"""Decode and encode images in a thread pool, in input order and in constant memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from pipeline_lib.backbones.device_queue import PendingTensors, overlap_batches
from pipeline_lib.backbones.features import Features, compute_row_size
from pipeline_lib.backbones.fork_safety import register_fork_handler
from pipeline_lib.backbones.models.architecture import check_architecture, uses_full_rank
from pipeline_lib.backbones.regions import cut_views, get_patch_boxes, get_view_boxes
from pipeline_lib.backbones.runtimes import (
    GPU_BATCH_SIZE,
    GpuRuntime,
    OnnxRuntime,
    TorchRuntime,
    concat_outputs,
    load_runtime,
)
from pipeline_lib.backbones.versions import get_image_version_hash
from pipeline_lib.backbones.view_loading import LoadedViews, ViewGeometry, ViewLoader, decode_image
from pipeline_lib.backbones.weights import compute_checksum, read_config
from pipeline_lib.device import get_cpu_count, get_device, get_image_precision, limit_torch_threads
from pipeline_lib.photos import PhotoError
from pipeline_lib.photos.decoding import ImageSource
from pipeline_lib.settings import Settings

SCORING_BATCH_SIZE = 16  # as many more images are queued, so the encoder is not idle during scoring
MAX_THREADS = 32
DECODING_BATCH_SIZE = 8  # images per task, when the threads only decode for a GPU


class View(Settings):
    """The `view` section of params.yaml."""

    size: int | None = Field(ge=32, le=1024)  # in pixels; None selects the backbone's native size
    tiles: int = Field(ge=1, le=4)  # per side; 1 encodes only the whole image


class Batch(NamedTuple):
    """The result of encoding consecutive images.

    Attributes:
        photos: The images that were decoded, as they were passed in.
        features: The features of `photos`, or None if `photos` is empty.
        failures: The images that could not be decoded, each with its error.
    """

    photos: list[ImageSource]
    features: Features | None
    failures: list[tuple[ImageSource, PhotoError]]


@dataclass(frozen=True)
class ImageEncoder:
    """A backbone's image tower with a fixed view. The weights load on first use.

    The fields are stored in a tagger, so their names are a file format.
    """

    backbone: str
    checksum: str
    dim: int
    size: int  # of a view, in pixels
    tiles: int  # per side
    # A tile's side, in grid cells. New encoders use 1; the default is for taggers stored without this field.
    overlap: float = 1.2

    def __post_init__(self) -> None:
        register_fork_handler()

    @staticmethod
    def create(backbone: str, view: View) -> ImageEncoder:
        """Create an encoder, downloading the backbone if necessary.

        Args:
            backbone: A local directory, an open_clip model name, or MODEL:WEIGHTS.
            view: The input size and the number of tiles.

        Raises:
            InputError: The backbone cannot be found, or its architecture is not supported.
        """
        check_architecture(backbone)
        config = read_config(backbone)["model_cfg"]
        directory = Path(backbone).expanduser()
        name = str(directory.resolve()) if directory.is_dir() else backbone
        size = view.size or config["vision_cfg"].get("image_size", 224)
        return ImageEncoder(
            name, compute_checksum(backbone), config["embed_dim"], size, view.tiles, overlap=1
        )

    @property
    def identity(self) -> str:
        """The cache key of this encoder's features. See versions.py."""
        precision = get_image_precision()
        view = f"{self.size}px-{self.tiles}-{self.side}"
        return f"images-{get_image_version_hash(precision)}-{self.checksum}-{view}-{precision}"

    @property
    def side(self) -> int:
        """The side in pixels of the square that an image is resized to before its views are cut."""
        return round(self.size * self.tiles / self.overlap) if self.tiles > 1 else self.size

    @property
    def views(self) -> int:
        """The number of views per image."""
        return len(get_view_boxes(self.tiles, self.overlap))

    @property
    def patch_count(self) -> int:
        """The number of patches per view."""
        return (len(self.get_region_boxes()) + 1) // self.views - 1

    @property
    def full_rank(self) -> bool:
        return uses_full_rank(self.backbone)

    @property
    def merges_tokens(self) -> bool:
        """False with tiles: they exist to find small objects, and token merging loses some of those."""
        return self.tiles == 1

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ImageEncoder, astuple(self)  # a cluster's workers load their own weights

    def get_region_boxes(self) -> np.ndarray:
        """Return each region's box [R, 4] as left, top, right and bottom, from 0 to 1."""
        view_boxes = get_view_boxes(self.tiles, self.overlap)
        patch_boxes = get_patch_boxes(read_config(self.backbone)["model_cfg"]["vision_cfg"], self.size)
        origins = np.tile(view_boxes[:, None, :2], 2)
        sides = view_boxes[:, None, 2:3] - view_boxes[:, None, :1]
        return np.concatenate([(origins + sides * patch_boxes).reshape(-1, 4), view_boxes[1:]])

    def estimate_row_size(self) -> int:
        """Return the size in bytes of one image's stored features."""
        return compute_row_size(self.views, self.patch_count, self.dim, full_rank=self.full_rank)

    def stream(self, photos: Iterable[ImageSource]) -> Iterator[Batch]:
        """Encode images lazily, and report those that cannot be decoded instead of raising.

        Args:
            photos: Paths, bytes, open files, PIL images or NumPy arrays. The iterable may be unbounded.

        Yields:
            Batches of consecutive images, in input order.
        """
        remaining = iter(photos)
        for first_image in remaining:  # the runtime loads inside the loop, so never for an empty input
            images = chain([first_image], remaining)
            if isinstance(self._runtime, GpuRuntime):
                yield from self._stream_on_gpu(self._runtime, images)
            else:
                with limit_torch_threads((os.cpu_count() or 1) // 2):
                    yield from _map_in_threads(partial(self._encode_on_cpu, self._runtime), images)

    def encode_images(self, images: Iterable[ImageSource]) -> Iterator[Features]:
        """Yield features in batches as `stream` does, but raise PhotoError for an unreadable image."""
        for batch in self.stream(images):
            if batch.failures:
                _, error = batch.failures[0]
                raise error
            assert batch.features is not None
            yield batch.features

    def encode_rows(self, images: Sequence[ImageSource]) -> Iterator[list[bytes]]:
        """Yield the serialized features of `images` in batches."""
        return (features.to_rows() for features in self.encode_images(images))

    @cached_property
    def _runtime(self) -> OnnxRuntime | TorchRuntime | GpuRuntime:
        return load_runtime(self.backbone, self.checksum, self.size, merge_tokens=self.merges_tokens)

    @cached_property
    def _view_loader(self) -> ViewLoader:
        geometry = ViewGeometry(self.side, self.size, self.tiles)
        return ViewLoader(geometry, pin_memory=get_device().type == "cuda")

    def _load_square(self, image: ImageSource) -> Tensor:
        """Resize without cropping, which would lose objects at the edges. The ONNX example does the same."""
        decoded = decode_image(image, self.side)
        return torch.from_numpy(np.array(decoded.resize((self.side, self.side), Image.Resampling.BICUBIC)))

    def _encode_on_cpu(self, runtime: OnnxRuntime | TorchRuntime, image: ImageSource) -> Batch:
        try:
            views = cut_views(self._load_square(image), self.size, self.tiles)
        except PhotoError as error:
            return Batch([], None, [(image, error)])
        return Batch([image], Features.from_compressed(self.views, *runtime(views.numpy())), [])

    def _stream_on_gpu(self, runtime: GpuRuntime, images: Iterator[ImageSource]) -> Iterator[Batch]:
        """Batches have a fixed size, and do not depend on timing, so that a run is repeatable."""
        loader = self._view_loader
        tasks_per_batch = max(1, GPU_BATCH_SIZE // (DECODING_BATCH_SIZE * self.views))

        def load_task(task: Sequence[ImageSource]) -> tuple[Sequence[ImageSource], LoadedViews]:
            return task, loader.load(task)

        loaded_tasks = _map_in_threads(load_task, batched(images, DECODING_BATCH_SIZE, strict=False))
        groups = batched(loaded_tasks, tasks_per_batch, strict=False)
        with limit_torch_threads(1), closing(loaded_tasks):
            for batch, parts in overlap_batches(_submit_batch(runtime, group) for group in groups):
                features = Features.from_compressed(self.views, *concat_outputs(parts)) if parts else None
                yield batch._replace(features=features)


def get_batch_size() -> int:
    """Return the number of images to hash, cache or score at once on the current device."""
    return SCORING_BATCH_SIZE if get_device().type == "cpu" else GPU_BATCH_SIZE


def _submit_batch(
    runtime: GpuRuntime, loaded_tasks: Sequence[tuple[Sequence[ImageSource], LoadedViews]]
) -> tuple[Batch, list[PendingTensors]]:
    """Start encoding the readable images. The returned batch has no features yet."""
    batch = Batch([], None, [])
    for images, loaded in loaded_tasks:
        for image, error in zip(images, loaded.errors, strict=True):
            if error:
                batch.failures.append((image, PhotoError(error)))
            else:
                batch.photos.append(image)
    return batch, runtime.submit([loaded.views.flatten(0, 1) for _, loaded in loaded_tasks])


def _get_thread_count() -> int:
    return min(MAX_THREADS, get_cpu_count())


def _map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """Like `Executor.map(buffersize=)`, which would withhold results until a slow input fills its buffer."""
    max_pending = 2 * _get_thread_count() + SCORING_BATCH_SIZE
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(_get_thread_count()) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending or pending[0].done():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
