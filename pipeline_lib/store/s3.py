"""Files in S3-compatible storage, named s3://BUCKET/KEY.

The endpoint, region and keys come from the usual AWS variables and files. boto3 is used for its
paged listings, which need constant memory, and for atomic uploads.
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pipeline_lib.errors import InputError
from pipeline_lib.store.atomic import check_output, write_atomically


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


@cache
def _get_client() -> Any:
    try:
        import boto3
    except ImportError:
        raise InputError("s3:// URLs need boto3: install wordsight with its `s3` extra") from None
    return boto3.Session().client("s3")


@contextmanager
def _connect(url: str) -> Iterator[tuple[Any, str, str]]:
    """Yield the client, bucket and key of `url`. S3 errors are raised as OSError, like disk errors."""
    client = _get_client()
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = url.removeprefix("s3://").partition("/")
    try:
        yield client, bucket, key
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise OSError(f"{url}: {' '.join(str(error).split())}") from None


def list_objects(url: str) -> Iterator[tuple[str, str]]:
    """Yield the URL and ETag of the object `url`, or of every object under it, sorted by key."""
    with _connect(url) as (client, bucket, key):
        prefix = f"{key.rstrip('/')}/" if key else ""
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
            for entry in page.get("Contents", []):
                if entry["Key"] == key or entry["Key"].startswith(prefix):
                    yield f"s3://{bucket}/{entry['Key']}", entry["ETag"]


def read_object(url: str) -> io.BytesIO:
    with _connect(url) as (client, bucket, key):
        content = io.BytesIO(client.get_object(Bucket=bucket, Key=key)["Body"].read())
    content.name = url
    return content


def delete_object(url: str) -> None:
    with _connect(url) as (client, bucket, key):
        client.delete_object(Bucket=bucket, Key=key)


def check_output_location(
    location: str, description: str, is_previous_output: Callable[[Path], bool], *, force: bool
) -> None:
    """Apply `check_output` to a local path or an s3:// URL."""
    if not is_remote(location):
        check_output(Path(location), description, is_previous_output, force=force)
    elif not force:
        with fetch_existing_file(location) as copy:
            try:
                if copy:
                    check_output(copy, description, is_previous_output)
            except InputError as error:
                raise InputError(str(error).replace(str(copy), location)) from None


@contextmanager
def fetch_existing_file(location: str) -> Iterator[Path | None]:
    """Yield a local path with the content of a file or an s3:// object, or None if there is none."""
    if not is_remote(location):
        yield Path(location) if Path(location).is_file() else None
    elif next(list_objects(location), (None,))[0] != location:
        yield None
    else:
        with tempfile.TemporaryDirectory() as directory:
            copy = Path(directory, "download")
            with _connect(location) as (client, bucket, key):
                client.download_file(bucket, key, str(copy))
            yield copy


@contextmanager
def write_location(location: str, permissions_from: Path | None = None) -> Iterator[Path]:
    """Like `write_atomically`, for a local path or an s3:// URL."""
    if not is_remote(location):
        with write_atomically(Path(location), permissions_from) as temporary_path:
            yield temporary_path
        return
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory) / "upload"
        yield temporary_path
        with _connect(location) as (client, bucket, key):
            client.upload_file(str(temporary_path), bucket, key)
