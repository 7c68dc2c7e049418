"""A directory of Parquet shards. Its index is written last, so a directory with an index is complete."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import write_atomically
from pipeline_lib.store.records import read_json, write_json

log = logging.getLogger(__name__)

SHARD_BYTES = 64 << 20
STORED_COPIES = 3  # the resumable cache, the shards, and DVC's cache of them


def check_disk_space(directory: Path, size: int) -> None:
    """Log the disk space that `size` bytes of shards need, and raise an InputError if they do not fit."""
    directory.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(directory).free
    summary = (
        f"{size / 1e9:.2f} GB of shards ({STORED_COPIES * size / 1e9:.2f} GB with caches), "
        f"{free / 1e9:.1f} GB free"
    )
    if size > free:
        raise InputError(f"not enough disk for {directory}: {summary}")
    log.info(f"{directory}: about {summary}")


def write_shards(directory: Path, records: Iterable[dict[str, Any]], **metadata: Any) -> None:
    """Write `records` as shards, and `metadata` into the index.

    Each record has the column `vectors` (see backbones/features.py) and may have others.
    """
    import pyarrow as pa  # slow to import, and tagging needs no shards
    import pyarrow.parquet as pq

    counts: list[int] = []
    digest = hashlib.sha256()
    for shard_index, shard in enumerate(_split_into_shards(records)):
        with write_atomically(directory / f"{shard_index:05}.parquet") as temporary_path:
            table = pa.Table.from_pylist(shard)
            pq.write_table(
                table, temporary_path, compression="none", use_dictionary=False, write_statistics=False
            )
            digest.update(temporary_path.read_bytes())
        counts.append(len(shard))
    write_json(directory / "index.json", {**metadata, "counts": counts, "sha256": digest.hexdigest()})


def _split_into_shards(records: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    shard, size = [], 0
    for record in records:
        shard.append(record)
        size += len(record["vectors"])
        if size >= SHARD_BYTES:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


class Shards:
    """Reads a directory of shards. Iterating yields each shard's columns.

    Args:
        directory: A directory written by `write_shards`.
        backbone: The checksum of the backbone that must have encoded the vectors.
    """

    def __init__(self, directory: Path, backbone: str) -> None:
        self.directory = directory
        self.index = read_json(directory / "index.json")
        if self.index["backbone"] != backbone:
            raise InputError(
                f"{directory} was made with another backbone ({self.index['name']}): encode again"
            )
        self.dim: int = self.index["dim"]
        self.counts: list[int] = self.index["counts"]  # records per shard

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[dict[str, list[Any]]]:
        return map(self.read, range(len(self.counts)))

    def read(self, shard_index: int) -> dict[str, list[Any]]:
        import pyarrow.parquet as pq

        return pq.ParquetFile(self.directory / f"{shard_index:05}.parquet").read().to_pydict()


class MemoryShards:
    """The interface of `Shards` for records that are held in memory."""

    def __init__(self, records: Iterable[dict[str, Any]], dim: int) -> None:
        self._shards, self.dim = list(_split_into_shards(records)), dim
        self.counts = list(map(len, self._shards))

    def read(self, shard_index: int) -> dict[str, list[Any]]:
        shard = self._shards[shard_index]
        return {column: [record[column] for record in shard] for column in shard[0]}
