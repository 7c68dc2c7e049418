"""Agreement and throughput on a CUDA device: `python -m benchmarks.gpu TAGGER IMAGES CAPTIONS`.

TAGGER is a tagger's directory, IMAGES a directory of JPEG files, and CAPTIONS a file with one caption per
line. The baseline is stock open_clip in bf16, which computes only the global embedding. Without a CUDA
device, only the agreement of the CPU's bf16 and int8 is measured.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from PIL import Image
from torch.nn.functional import cosine_similarity
from torch.utils.data import DataLoader

from benchmarks.encoders import list_jpeg_files, load_stock_model
from benchmarks.harness import Row, print_table, run_command, time_call
from pipeline_lib.backbones.features import Features, unpack_plain_rows
from pipeline_lib.backbones.text_encoder import TextEncoder
from pipeline_lib.device import get_cpu_count
from pipeline_lib.library.predictor import Predictor
from pipeline_lib.photos.files import find_files
from pipeline_lib.store.cache import get_or_compute, use_temporary_cache
from pipeline_lib.store.shards import write_shards
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

AGREEMENT_COUNT = 128
IMAGE_BATCH_SIZE = 64
CAPTION_BATCH_SIZE = 512
WARM_UP_COUNT = 512
REPEAT_COUNT = 3
BASELINE = "stock open_clip, bf16"


def compute_outputs(
    tagger_directory: Path, paths: list[Path], captions: list[str], device: str, precision: str
) -> dict[str, torch.Tensor]:
    with patch.dict(os.environ, WORDSIGHT_DEVICE=device, WORDSIGHT_PRECISION=precision):
        tagger = Tagger.load(tagger_directory)
        features = Features.concat(tagger.encoder.encode_images(paths))
        text_encoder = TextEncoder(tagger.encoder.backbone, tokens=False)
        rows = [row for batch in text_encoder.encode_rows(captions) for row in batch]
        return {
            "image": features.pooled,
            "region": features.regions,
            "caption": unpack_plain_rows(rows, text_encoder.dim)[0].float(),
            "probability": torch.from_numpy(tagger.score(features)),
        }


def measure_agreement(tagger_directory: Path, paths: list[Path], captions: list[str]) -> list[Row]:
    """Compare embeddings, probabilities and tags with those of fp32 on the CPU."""
    expected = compute_outputs(tagger_directory, paths, captions, "cpu", "fp32")
    configurations = [("cpu", "bf16"), ("cpu", "int8")]
    if torch.cuda.is_available():
        configurations += [("cuda", "fp32"), ("cuda", "bf16")]
    rows = []
    for device, precision in configurations:
        actual = compute_outputs(tagger_directory, paths, captions, device, precision)
        row: Row = {"device": device, "precision": precision}
        for name in ("image", "region", "caption"):
            cosines = cosine_similarity(actual[name], expected[name], dim=-1)
            row[f"{name} cosine, mean / min"] = f"{cosines.mean():.5f} / {cosines.min():.5f}"
        errors = (actual["probability"] - expected["probability"]).abs()
        row["probability error, mean / max"] = f"{errors.mean():.5f} / {errors.max():.5f}"
        expected_tags = expected["probability"] >= 0.5
        changed_tags = (actual["probability"] >= 0.5) != expected_tags
        row["changed / reference tags"] = f"{changed_tags.sum()} / {expected_tags.sum()}"
        rows.append(row)
    return rows


def measure_rates(contenders: dict[str, Callable[[Sequence], object]], items: Sequence) -> list[Row]:
    """Return each contender's items per second after a warm-up. The contenders alternate."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for process in contenders.values():
        process(items[:WARM_UP_COUNT])
    for _ in range(REPEAT_COUNT):
        for name, process in contenders.items():
            _, seconds = time_call(lambda process=process: process(items))
            rates[name].append(len(items) / seconds)
    return [
        {"contender": name, "median": median(values), "min": min(values), "max": max(values)}
        for name, values in rates.items()
    ]


def measure_throughput(tagger_directory: Path, paths: list[Path], captions: list[str]) -> None:
    tagger = Tagger.load(tagger_directory)
    text_encoder = TextEncoder(tagger.encoder.backbone, tokens=True)
    model, transform, get_tokenizer = load_stock_model(tagger_directory)
    model, tokenizer = model.to("cuda", torch.bfloat16), get_tokenizer()

    def load_images(batch: list[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(path)) for path in batch])

    @torch.inference_mode()
    def encode_with_stock(
        items: Sequence, batch_size: int, collate: Callable, encode: Callable
    ) -> torch.Tensor:
        loader = DataLoader(
            items,
            batch_size,
            num_workers=get_cpu_count(),
            collate_fn=collate,
            pin_memory=True,
            multiprocessing_context="fork",
        )
        return torch.cat([encode(batch.to("cuda", non_blocking=True)) for batch in loader]).cpu()

    def predict_with_empty_cache(items: Sequence[Path]) -> object:
        with use_temporary_cache(), Predictor(tagger) as predictor:
            return list(predictor.predict_files(find_files(list(map(str, items)))))

    def write_caption_shards(items: Sequence[str]) -> None:
        with tempfile.TemporaryDirectory() as directory:
            rows = get_or_compute(Path(directory), "texts", items, items, text_encoder.encode_rows)
            write_shards(Path(directory), ({"vectors": row} for row in rows))

    def write_stock_shards(items: Sequence[str]) -> None:
        vectors = encode_with_stock(items, CAPTION_BATCH_SIZE, tokenizer, model.encode_text).half().numpy()
        with tempfile.TemporaryDirectory() as directory:
            write_shards(Path(directory), ({"vectors": vector.tobytes()} for vector in vectors))

    image_contenders = {
        "Tagger.tag_all": lambda items: list(tagger.tag_all(items)),
        "Predictor, with hashing and an empty cache": predict_with_empty_cache,
        BASELINE: lambda items: encode_with_stock(
            items, IMAGE_BATCH_SIZE, load_images, lambda batch: model.encode_image(batch.bfloat16())
        ),
    }
    caption_contenders = {
        "wordsight, to rows": lambda items: sum(map(len, text_encoder.encode_rows(items))),
        "wordsight, through the cache to shards": write_caption_shards,
        f"{BASELINE}, to shards": write_stock_shards,
    }
    print_table(f"images per second, {len(paths)} files", measure_rates(image_contenders, paths))
    print_table(f"captions per second, {len(captions)} lines", measure_rates(caption_contenders, captions))


def measure_command(tagger_directory: Path, paths: list[Path]) -> list[Row]:
    """Time `wordsight tag` from process start to exit."""
    rows = []
    for count in (1, len(paths)):
        _, usage = run_command("wordsight", "tag", tagger_directory, "--no-cache", *paths[:count])
        rows.append({"images": count} | usage)
    return rows


def main(tagger: Path, images: Path, captions: Path, count: int = 32768) -> None:
    paths, lines = list_jpeg_files(images, count), captions.read_text(encoding="utf-8").splitlines()
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, {get_cpu_count()} cores, torch {torch.__version__}")
        measure_throughput(tagger, paths, lines)
        print_table("wordsight tag", measure_command(tagger, paths))
    agreement = measure_agreement(tagger, paths[:AGREEMENT_COUNT], lines[:AGREEMENT_COUNT])
    print_table("agreement with fp32 on the CPU", agreement)


if __name__ == "__main__":
    run_script(main)
