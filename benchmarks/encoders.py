"""Compare the encoders with open_clip and OpenVINO: `python -m benchmarks.encoders TABLE TAGGER SOURCE`.

TABLE is tagging, commands, peak or captions. TAGGER is a tagger's directory. SOURCE is a directory of JPEG
files or, for captions, a file with one caption per line. The baselines compute only the global vector.
Model loading is excluded from the timings, except in the commands table.
"""

import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from benchmarks.harness import Row, add_speed_ratios, print_table, run_command, run_isolated, time_call
from pipeline_lib.backbones.onnx.sessions import create_session
from pipeline_lib.backbones.onnx.tracer import IR_VERSION, OPSET
from pipeline_lib.backbones.weights import locate_backbone
from pipeline_lib.datasets.image_set import read_labels, read_paths
from pipeline_lib.device import get_cpu_count
from pipeline_lib.tagger.tagger import Tagger
from stages.common import run_script

STOCK_FP32 = "stock open_clip, fp32"
STOCK_BF16 = "stock open_clip, bf16"
OPENVINO = "stock model on OpenVINO"
BATCH_SIZE = 16
REPEAT_COUNT = 5
# The fastest program that a user could write: the converted model and the prompts are already on disk.
OPENVINO_SCRIPT = """
import sys; sys.modules["openvino_telemetry"] = None
import numpy as np, openvino as ov
from PIL import Image
directory, *paths = sys.argv[1:]
model = ov.compile_model(f"{directory}/model.xml", "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
queue, prompts, side = ov.AsyncInferQueue(model), np.load(f"{directory}/prompts.npy"), model.input().shape[2]
scores = {}
queue.set_callback(lambda request, path: scores.update({path: request.get_output_tensor().data @ prompts.T}))
for path in paths:
    pixels = np.asarray(Image.open(path).convert("RGB").resize((side, side)), np.float32) / 127.5 - 1
    queue.start_async(np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]), path)
queue.wait_all()
"""


def list_jpeg_files(directory, count):
    return sorted(Path(directory).rglob("*.jpg"))[: int(count)]


def read_evaluation_images(project, count):
    paths = [Path(project) / path for path in read_paths(Path(project) / "data/inputs/eval_images.parquet")]
    return paths[: int(count)], read_labels(Path(project) / "data/eval/labels.parquet")[: int(count)]


def load_stock_model(directory):
    """Return open_clip's model, transform and tokenizer factory for a tagger or a project."""
    import open_clip

    project_tagger = Path(directory) / "models/tagger"
    tagger = project_tagger if project_tagger.is_dir() else directory
    name = f"local-dir:{locate_backbone(Tagger.load(tagger).encoder.backbone)}"
    model, _, transform = open_clip.create_model_and_transforms(name, require_pretrained=True)
    return model.eval().requires_grad_(False), transform, partial(open_clip.get_tokenizer, name)


def convert_to_openvino(model, transform):
    # Importing OpenVINO reports usage to its makers, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino as ov

    example = transform(Image.new("RGB", (64, 64)))[None]
    program = torch.export.export(model.visual, (example,))
    return ov, ov.convert_model(program, input=[list(example.shape)])


def create_openvino_encoder(model, transform):
    ov, converted = convert_to_openvino(model, transform)
    queue = ov.AsyncInferQueue(ov.compile_model(converted, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))

    def encode(paths):
        vectors = [None] * len(paths)
        queue.set_callback(lambda request, i: vectors.__setitem__(i, request.get_output_tensor().data.copy()))
        for i, path in enumerate(paths):
            queue.start_async(transform(Image.open(path))[None].numpy(), i)
        queue.wait_all()
        return vectors

    return encode


def encode_with_torch(model, transform, paths):
    def collate(batch):
        return torch.stack([transform(Image.open(path)) for path in batch])

    loader = torch.utils.data.DataLoader(paths, BATCH_SIZE, collate_fn=collate)
    with torch.inference_mode():
        return [model.encode_image(batch) for batch in loader]


def measure_image_rate(tagger, directory, contender, count):
    if contender.startswith("wordsight"):
        process = Tagger.load(tagger).probabilities
    else:
        model, transform, _ = load_stock_model(tagger)
        if contender == OPENVINO:
            process = create_openvino_encoder(model, transform)
        else:
            process = partial(encode_with_torch, model, transform)
    paths = list_jpeg_files(directory, count)
    process(paths[:4])
    return {"contender": contender, "images/s": len(paths) / time_call(lambda: process(paths))[1]}


def measure_caption_rate(tagger, file, contender, count):
    from pipeline_lib.backbones.text_encoder import TextEncoder

    texts = Path(file).read_text().splitlines()[: int(count)]
    if contender.startswith("wordsight"):
        encoder = TextEncoder(Tagger.load(tagger).encoder.backbone, tokens=True)

        def encode(texts):
            return list(encoder.encode_rows(texts))
    else:
        model, _, get_tokenizer = load_stock_model(tagger)
        tokenizer = get_tokenizer()

        def encode(texts):
            with torch.inference_mode(), torch.autocast("cpu", enabled=contender == STOCK_BF16):
                return [model.encode_text(batch) for batch in tokenizer(texts).split(64)]

    encode(texts[:8])
    return {"contender": contender, "captions/s": len(texts) / time_call(lambda: encode(texts))[1]}


def compare_contenders(function, tagger, source, counts, rate) -> list[Row]:
    """Measure each contender. The first two alternate repeatedly, as rates vary by 10% between processes."""
    runs = defaultdict(list)
    for name in [*counts, *list(counts)[:2] * (REPEAT_COUNT - 1)]:
        precision = {"WORDSIGHT_PRECISION": name[-4:]} if name.startswith("wordsight in") else {}
        runs[name].append(run_isolated(function, tagger, source, name, counts[name], **precision))
    rows = []
    for repeats in runs.values():
        rates = [run[rate] for run in repeats]
        rows.append(repeats[0] | {rate: median(rates), "slowest": min(rates), "fastest": max(rates)})
    return add_speed_ratios(rows, rate)


def benchmark_tagging(tagger: Path, images: Path, count: int) -> list[Row]:
    counts = {"wordsight": count, OPENVINO: count, "wordsight in fp32": count // 4, STOCK_FP32: count // 8}
    return compare_contenders(measure_image_rate, tagger, images, counts, "images/s")


def benchmark_captions(tagger: Path, file: Path, count: int) -> list[Row]:
    counts = {"wordsight": 2 * count, STOCK_BF16: count // 2, STOCK_FP32: count // 4}
    return compare_contenders(measure_caption_rate, tagger, file, counts, "captions/s")


def benchmark_commands(tagger: Path, images: Path, count: int) -> list[Row]:
    """Time whole processes from start to exit, with only the converted models cached."""
    paths = list_jpeg_files(images, count)
    # Not with --no-cache, which would convert the encoder in every run.
    tag = [sys.executable, Path(sys.executable).with_name("wordsight"), "tag", tagger]
    with tempfile.TemporaryDirectory() as directory:
        ov, converted = convert_to_openvino(*load_stock_model(tagger)[:2])
        ov.save_model(converted, f"{directory}/model.xml", compress_to_fp16=False)
        loaded = Tagger.load(tagger)
        np.save(f"{directory}/prompts.npy", np.ones((len(loaded.classes), loaded.encoder.dim), np.float32))

        def time_process(name: str, *arguments: object) -> Row:
            for cache_file in Path(directory).glob("*.sqlite*"):
                cache_file.unlink()
            return {"command": name} | run_command(*arguments, WORDSIGHT_CACHE=directory)[1]

        openvino = [sys.executable, "-c", OPENVINO_SCRIPT, directory]
        first_use = time_process("wordsight tag, one image, first use", *tag, paths[0])
        one_image = time_process("wordsight tag, one image", *tag, paths[0])
        ours = time_process(f"wordsight tag, {len(paths)} images", *tag, *paths)
        peer = time_process(f"OpenVINO script, {len(paths)} images", *openvino, *paths)
    return [first_use, one_image, ours | {"faster than OpenVINO by": peer["seconds"] / ours["seconds"]}, peer]


def measure_int8_peak() -> float:
    """Return the best rate of ten large int8 matrix products on all CPUs, in billions of operations/s."""
    side, thread_count = 2048, get_cpu_count()
    random = np.random.default_rng(0)
    weight = numpy_helper.from_array(random.integers(-60, 60, (side, side), np.int8), "weight")
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weight"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, (side, side))],
        [helper.make_tensor_value_info("y", TensorProto.INT32, (side, side))],
        [weight],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    multiply = partial(create_session(model.SerializeToString()).run, None)
    inputs = [{"x": random.integers(0, 256, (side, side), np.uint8)}] * thread_count
    with ThreadPoolExecutor(thread_count) as pool:
        seconds = min(time_call(lambda: list(pool.map(multiply, inputs)))[1] for _ in range(10))
    return thread_count * 2 * side**3 / seconds / 1e9


def benchmark_peak(tagger: Path, images: Path, count: int) -> list[Row]:
    """Compare the operation rate of decoding and encoding with the CPU's int8 peak."""
    from torch.utils.flop_counter import FlopCounterMode

    from pipeline_lib.backbones.models.image_towers import load_tower

    encoder, paths = Tagger.load(tagger).encoder, list_jpeg_files(images, count)
    tower = load_tower(encoder.backbone, torch.device("cpu"), torch.float32)
    with FlopCounterMode(display=False) as counter:  # omits attention, which does not run in int8
        tower(torch.zeros(1, 3, encoder.size, encoder.size))
    list(encoder.encode_images(paths[:4]))
    rate = len(paths) / time_call(lambda: list(encoder.encode_images(paths)))[1]
    achieved, peak_rate = rate * encoder.views * counter.get_total_flops() / 1e9, measure_int8_peak()
    return [
        {"images/s": rate, "GOP/s": achieved, "peak GOP/s": peak_rate, "share of peak": achieved / peak_rate}
    ]


def main(table: str, tagger: Path, source: Path, count: int = 128) -> None:
    tables = {
        "tagging": benchmark_tagging,
        "commands": benchmark_commands,
        "peak": benchmark_peak,
        "captions": benchmark_captions,
    }
    print_table(table, tables[table](tagger, source, count))


if __name__ == "__main__":
    from benchmarks import encoders  # `run_isolated` needs an importable module name, not __main__

    run_script(encoders.main)
