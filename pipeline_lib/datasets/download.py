"""Resumable downloads of VOC and COCO from their publishers, verified before extraction."""

import hashlib
import tarfile
import time
import zipfile
from http import HTTPStatus
from pathlib import Path

import requests
import yaml
from filelock import FileLock
from tqdm import tqdm

from pipeline_lib.errors import InputError

DATASETS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
RETRY_DELAYS = (1, 3, 10, 30)  # seconds between consecutive attempts that make no progress
TIMEOUT = 60  # seconds
CHUNK_SIZE = 2**16


def download_dataset(name: str, directory: Path) -> Path:
    """Download and extract the archives of a dataset that are not yet in `directory`.

    Args:
        name: A key of download.yaml, such as `voc2007`.
        directory: Where the archives are extracted.

    Returns:
        The dataset's root directory, for `read_image_set`.

    Raises:
        InputError: If `name` is unknown, or an archive cannot be downloaded, verified or extracted.
    """
    if name not in DATASETS:
        raise InputError(f"unknown dataset '{name}': choose from {', '.join(DATASETS)}")
    download_directory = directory / ".downloads"
    download_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(download_directory / "lock"):
        for url, expected_md5 in DATASETS[name]["archives"].items():
            archive = download_directory / url.rpartition("/")[2]
            extracted_marker = download_directory / f"{archive.name}.unpacked"
            if not extracted_marker.exists():
                _download_archive(url, expected_md5, archive)
                _extract_archive(archive, directory)
                extracted_marker.touch()
            archive.unlink(missing_ok=True)
    return directory / DATASETS[name]["root"]


def _download_archive(url: str, expected_md5: str, archive: Path) -> None:
    if archive.exists() and _compute_md5(archive) == expected_md5:
        return
    partial_file = archive.with_suffix(".part")
    _download_with_retries(url, partial_file)
    actual_md5 = _compute_md5(partial_file)
    if actual_md5 != expected_md5:
        partial_file.unlink()
        raise InputError(
            f"MD5 mismatch for {url}: expected {expected_md5}, found {actual_md5}. "
            "The download was deleted: run again to retry"
        )
    partial_file.replace(archive)


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _download_with_retries(url: str, partial_file: Path) -> None:
    partial_file.touch()
    delays, max_size = list(RETRY_DELAYS), 0
    while True:
        try:
            _download_remainder(url, partial_file)
            return
        except requests.RequestException as error:
            status = 0 if error.response is None else error.response.status_code
            size = partial_file.stat().st_size
            if size > max_size:
                delays, max_size = list(RETRY_DELAYS), size
            is_permanent = 400 <= status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS
            if is_permanent or not delays:
                cause = f"HTTP {status}" if status else type(error).__name__
                raise InputError(f"could not download {url} ({cause}). Run again to resume") from None
            time.sleep(delays.pop(0))


def _download_remainder(url: str, partial_file: Path) -> None:
    """Append the bytes of `url` that `partial_file` does not have yet."""
    offset = partial_file.stat().st_size
    headers = {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if response.status_code == HTTPStatus.RANGE_NOT_SATISFIABLE:  # the file is complete
            return
        response.raise_for_status()
        if response.status_code == HTTPStatus.OK:  # the server ignored the range
            offset = 0
        length = response.headers.get("Content-Length", "")
        total = offset + int(length) if length.isdecimal() else None
        with (
            partial_file.open("ab" if offset else "wb") as file,
            tqdm(total=total, initial=offset, unit="B", unit_scale=True, disable=None) as progress,
        ):
            for chunk in response.iter_content(CHUNK_SIZE):
                progress.update(file.write(chunk))


def _extract_archive(archive: Path, directory: Path) -> None:
    """Nothing is written outside `directory`: zipfile sanitizes paths, and the tar filter rejects them."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(directory)
        else:
            with tarfile.open(archive) as tar_file:
                tar_file.extractall(directory, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(f"{archive} cannot be extracted: {error}") from None
