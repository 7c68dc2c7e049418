"""The stages `encode_eval`, `encode_train` and `encode_unlabelled`."""

from itertools import batched
from pathlib import Path

from tqdm import tqdm

from pipeline_lib.backbones.image_encoder import ImageEncoder, View
from pipeline_lib.errors import InputError
from pipeline_lib.library.index import Index
from pipeline_lib.photos.files import ImageFile
from pipeline_lib.projects.steps.context import read_param
from pipeline_lib.store.records import read_frame
from pipeline_lib.store.shards import check_disk_space, write_shards

READ_BATCH_SIZE = 64


def encode_manifest(manifest_file: Path, output_directory: Path, *, is_evaluation_set: bool) -> None:
    """Encode the images of a manifest, and write their global and region features as Parquet shards."""
    manifest = read_frame(manifest_file)
    if is_evaluation_set and not read_param("store_eval_features", bool):
        manifest = manifest.clear()  # the stage `score` encodes the images if the shards are empty
    encoder = ImageEncoder.create(read_param("backbone", str), read_param("view", View))
    check_disk_space(output_directory, len(manifest) * encoder.estimate_row_size())
    files = [ImageFile(path, str(Path(path).absolute()), "") for path in manifest["path"]]
    with tqdm(total=len(files), desc="encoding", delay=2, disable=None) as progress_bar:
        index = Index(encoder, files, lambda *_: progress_bar.update())
    if index.failures:  # the manifest excludes the images that were unreadable when it was written
        _, error = index.failures[0]
        raise InputError(f"{error}. It was readable when the images were listed: run `dvc repro` again")
    batches = batched(range(len(index)), READ_BATCH_SIZE, strict=False)
    rows = (row for batch in batches for row in index.read_stored_rows(batch))
    records = ({"id": image_id, "vectors": row} for image_id, row in zip(manifest["id"], rows, strict=True))
    write_shards(output_directory, records, name=encoder.backbone, backbone=encoder.checksum, dim=encoder.dim)
