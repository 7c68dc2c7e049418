"""The stage `encode_texts`."""

from pathlib import Path

from pipeline_lib.backbones.text_encoder import TEXT_BATCH_SIZE, TextEncoder
from pipeline_lib.backbones.weights import compute_checksum
from pipeline_lib.library.cluster import distribute_encoding
from pipeline_lib.projects.steps.context import get_project_cache_directory, read_param
from pipeline_lib.store.cache import get_or_compute
from pipeline_lib.store.records import read_frame
from pipeline_lib.store.shards import check_disk_space, write_shards


def encode_captions(captions_file: Path, output_directory: Path) -> None:
    """Encode the labelled captions, and write their global and token features as Parquet shards."""
    backbone = read_param("backbone", str)
    encoder = TextEncoder(backbone, tokens=True)
    captions = read_frame(captions_file).select("text", "labels")
    texts = captions["text"].to_list()
    check_disk_space(output_directory, sum(map(encoder.estimate_row_size, texts)))
    encode_rows = distribute_encoding(encoder.encode_rows, TEXT_BATCH_SIZE)
    rows = get_or_compute(get_project_cache_directory(), encoder.identity, texts, texts, encode_rows)
    records = (
        record | {"vectors": row} for record, row in zip(captions.iter_rows(named=True), rows, strict=True)
    )
    write_shards(
        output_directory, records, name=backbone, backbone=compute_checksum(backbone), dim=encoder.dim
    )
