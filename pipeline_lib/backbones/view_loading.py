"""Decode and resize images fast enough to feed a GPU.

Pillow holds the GIL for part of each image, which limits threads and delays the thread that drives the GPU.
A long run therefore moves decoding to worker processes. They are plain subprocesses, because
`multiprocessing` would import the caller's `__main__` again. A worker and a thread produce the same pixels.
"""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from pipeline_lib.backbones.regions import cut_views, get_view_boxes
from pipeline_lib.photos import PhotoError
from pipeline_lib.photos.decoding import ImageSource, load_image

DECODE_SCALE = 1.5  # a large image is decoded at no less than this multiple of `ViewGeometry.side`
MIN_FILES_FOR_WORKERS = 512  # a worker takes seconds to import torch, so a shorter run starts none
WORKER_IDLE_TIMEOUT_SECONDS = 30
MESSAGE_HEADER = struct.Struct("<I")  # the length of the JSON that follows
READY_SIGNAL = b"\1"


class ViewGeometry(NamedTuple):
    """The attributes of `ImageEncoder` that determine an image's views."""

    side: int
    size: int
    tiles: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape [V, size, size, 3] of one image's views."""
        return len(get_view_boxes(self.tiles, overlap=1)), self.size, self.size, 3


class LoadedViews(NamedTuple):
    """The result of decoding N images."""

    views: Tensor  # uint8 [readable images, V, size, size, 3]
    errors: list[str]  # N messages; empty for a readable image


def decode_image(image: ImageSource, side: int) -> Image.Image:
    """Decode `image` at a scale that suffices for a square of `side` pixels."""
    return load_image(image, min_side=int(DECODE_SCALE * side), min_preview_side=side)


def load_views(images: Sequence[ImageSource], geometry: ViewGeometry) -> LoadedViews:
    """Decode `images` and cut their views.

    torch's uint8 bicubic filter is Pillow's with SIMD instructions: several times as fast. On
    photographs, about 2% of its values differ from Pillow's, by a few levels at most.
    """
    side, size, tiles = geometry
    views = torch.empty(len(images), *geometry.shape, dtype=torch.uint8)
    errors, readable_count = [], 0
    for image in images:
        try:
            pixels = torch.from_numpy(np.array(decode_image(image, side)))
        except PhotoError as error:
            errors.append(str(error))
            continue
        square = interpolate(pixels[None].permute(0, 3, 1, 2), (side, side), mode="bicubic", antialias=True)
        views[readable_count] = cut_views(square[0].permute(1, 2, 0), size, tiles)
        errors.append("")
        readable_count += 1
    return LoadedViews(views[:readable_count], errors)


class ViewLoader:
    """Runs `load_views` for several threads, with up to one worker for each.

    Workers outlast a run, so that consecutive runs share them. They stop when they are idle, or when the
    loader is garbage-collected.

    Args:
        geometry: The views to cut.
        pin_memory: Whether to return the views in pinned memory, from which CUDA copies asynchronously.
    """

    def __init__(self, geometry: ViewGeometry, *, pin_memory: bool) -> None:
        self._geometry = geometry
        self._pin_memory = pin_memory
        self._can_start_workers = os.name == "posix"  # a worker's stdin is a socket
        self._workers: list[Worker] = []
        self._idle_workers: deque[Worker] = deque()
        self._file_count = 0  # since a worker last exited
        self._caller_count = 0
        self._lock = threading.Lock()
        weakref.finalize(self, _stop_workers, self._workers)

    def load(self, images: Sequence[ImageSource]) -> LoadedViews:
        """Return `load_views(images)`, from a worker if all images are paths and a worker is ready."""
        paths = [os.fsdecode(image) for image in images if isinstance(image, str | os.PathLike)]
        if len(paths) < len(images):
            return self._load_in_thread(images)
        with self._lock:
            self._caller_count += 1
            self._file_count += len(paths)
            self._start_worker_if_needed()
        try:
            return self._load_in_worker(paths) or self._load_in_thread(paths)
        finally:
            with self._lock:
                self._caller_count -= 1

    def _load_in_thread(self, images: Sequence[ImageSource]) -> LoadedViews:
        views, errors = load_views(images, self._geometry)
        return LoadedViews(views.pin_memory() if self._pin_memory else views, errors)

    def _load_in_worker(self, paths: list[str]) -> LoadedViews | None:
        try:
            worker = self._idle_workers.popleft()
        except IndexError:
            return None
        try:
            loaded = worker.load(paths, self._geometry, self._pin_memory) if worker.is_ready() else None
        except OSError:
            self._remove_worker(worker)
            return None
        self._idle_workers.append(worker)
        return loaded

    def _start_worker_if_needed(self) -> None:
        is_needed = self._file_count >= MIN_FILES_FOR_WORKERS and len(self._workers) < self._caller_count
        if not (is_needed and self._can_start_workers):
            return
        try:
            self._workers.append(Worker())
        except OSError:  # a limit on processes or memory
            self._can_start_workers = False
        else:
            self._idle_workers.append(self._workers[-1])

    def _remove_worker(self, worker: Worker) -> None:
        """Forget a worker that has exited. If it failed during its imports, so would the next one."""
        _stop_workers([worker])
        with self._lock:
            self._workers.remove(worker)
            self._file_count = 0
            if not worker.has_started:
                self._can_start_workers = False


def _stop_workers(workers: list[Worker]) -> None:
    for worker in workers:
        worker.process.kill()  # all first, so that they exit in parallel
    for worker in workers:
        worker.close()


class Worker:
    """A subprocess that runs `serve_requests`.

    The connection is a socket, because one call can then receive all pixels. A pipe returns 64 KB at a time,
    and the thread would wait for the GIL after each block.
    """

    def __init__(self) -> None:
        self._connection, child_connection = socket.socketpair()
        self.has_started = False
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=child_connection.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": import_path, "OMP_NUM_THREADS": "1"},
                process_group=0,  # Ctrl+C interrupts only the parent
            )
        self._connection.setblocking(False)

    def is_ready(self) -> bool:
        """Return whether the worker has finished its imports."""
        if not self.has_started:
            with suppress(BlockingIOError):
                _receive_into(self._connection, memoryview(bytearray(len(READY_SIGNAL))))
                self._connection.setblocking(True)
                self.has_started = True
        return self.has_started

    def load(self, paths: list[str], geometry: ViewGeometry, pin_memory: bool) -> LoadedViews:
        """Return `load_views(paths, geometry)`, or raise OSError if the worker has died."""
        _send_message(self._connection, [str(Path.cwd()), paths, geometry])
        errors = _receive_message(self._connection)
        views = torch.empty(errors.count(""), *geometry.shape, dtype=torch.uint8, pin_memory=pin_memory)
        _receive_into(self._connection, views.numpy().reshape(-1).data)
        return LoadedViews(views, errors)

    def close(self) -> None:
        self._connection.close()
        self.process.wait()


def serve_requests(connection: socket.socket) -> None:
    """Answer the requests of `Worker.load` until the parent closes `connection` or stops using it."""
    connection.settimeout(WORKER_IDLE_TIMEOUT_SECONDS)
    with suppress(ConnectionError, TimeoutError):
        connection.sendall(READY_SIGNAL)
        while True:
            working_directory, paths, geometry = _receive_message(connection)
            os.chdir(working_directory)
            views, errors = load_views(paths, ViewGeometry(*geometry))
            _send_message(connection, errors)
            connection.sendall(views.numpy().reshape(-1).data)


def _send_message(connection: socket.socket, message: list) -> None:
    content = json.dumps(message).encode()
    connection.sendall(MESSAGE_HEADER.pack(len(content)) + content)


def _receive_message(connection: socket.socket) -> list:
    header = bytearray(MESSAGE_HEADER.size)
    _receive_into(connection, memoryview(header))
    content = bytearray(MESSAGE_HEADER.unpack(header)[0])
    _receive_into(connection, memoryview(content))
    return json.loads(content)


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while len(buffer):
        byte_count = connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
        if not byte_count:
            raise ConnectionError("the connection was closed")
        buffer = buffer[byte_count:]


if __name__ == "__main__":
    serve_requests(socket.socket(fileno=sys.stdin.fileno()))
