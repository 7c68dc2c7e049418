"""The HTML report of an evaluation: one file, with inline SVG charts and embedded thumbnails."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pipeline_lib.calibration.thresholds import format_threshold
from pipeline_lib.evaluation.metrics import compute_precision_recall_curve, iterate_classes
from pipeline_lib.evaluation.results import Results
from pipeline_lib.photos import PhotoError
from pipeline_lib.photos.decoding import ImageSource, load_image
from pipeline_lib.store.atomic import write_atomically

REPORT_NAME = "report.html"
MAX_ERRORS = 18  # false negatives, and as many false positives
MAX_CURVE_POINTS = 40
MAX_PROMPTS = 100  # per method
THUMBNAIL_SIDE = 256
PROMPT_THUMBNAIL_SIDE = 112


def write_report(
    output_path: Path,
    results: Results,
    image_paths: Sequence[Path],
    *,
    subject: str = "",
    warning: str = "",
    caption_counts: dict[str, Any] | None = None,
    pixel_prompts: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write the report.

    Args:
        output_path: The HTML file to write.
        results: The evaluation's metrics.
        image_paths: The image of each row of `results.labels`.
        subject: Names the tagger and the labels, below the title.
        warning: A caveat about the metrics, which is shown before them.
        caption_counts: The content of metrics/captions.json, or None to omit that section.
        pixel_prompts: Each method's pixel prompts, as uint8 [classes, height, width, 3].
    """
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_threshold"] = format_threshold
    pixel_prompts = pixel_prompts or {}
    page = environment.get_template("report.html").render(
        subject=subject,
        warning=warning,
        summary=results.build_summary(),
        methods=dict(sorted(results.methods.items(), key=lambda item: -item[1].map.value)),
        classes=results.build_class_summaries(),
        class_indices={name: index for index, name in enumerate(results.classes)},
        curves=_build_curves(results),
        groups=results.groups,
        unmeasured_classes=results.unmeasured_classes,
        reliability=_build_reliability_points(results.reliability_bins),
        false_negatives=_find_worst_errors(results, image_paths, label=True),
        false_positives=_find_worst_errors(results, image_paths, label=False),
        caption_counts=caption_counts,
        prompts={name: _render_prompts(results.classes, pixels) for name, pixels in pixel_prompts.items()},
        all_prompts_shown=len(results.classes) <= MAX_PROMPTS,
    )
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")  # a file name may not be Unicode


def _build_reliability_points(bins: np.ndarray) -> list[tuple[float, float, int]]:
    """Return the mean probability, the positive rate and the label count of each non-empty bin."""
    label_counts, probability_sums, positive_counts = bins[:, bins[0] > 0]
    mean_probabilities, positive_rates = probability_sums / label_counts, positive_counts / label_counts
    return list(zip(mean_probabilities, positive_rates, label_counts.astype(int), strict=True))


def _build_curves(results: Results) -> dict[str, str]:
    """Return the precision-recall curve of each class that has a positive, as an SVG path."""
    class_columns = iterate_classes(results.probabilities, results.labels)
    return {
        name: _format_curve(*compute_precision_recall_curve(scores, is_positive))
        for name, (_, scores, is_positive) in zip(results.classes, class_columns, strict=True)
        if is_positive.any()
    }


def _format_curve(precision: np.ndarray, recall: np.ndarray) -> str:
    """Return the step curve as an SVG path in a 100 by 100 box. The area under it is the AP."""
    indices = np.unique(np.linspace(len(recall) - 1, 0, MAX_CURVE_POINTS).round().astype(int))
    steps = (f"V{100 - 100 * precision[index]:.0f}H{100 * recall[index]:.0f}" for index in indices)
    return f"M0 100{''.join(steps)}V100"


def _find_worst_errors(results: Results, image_paths: Sequence[Path], *, label: bool) -> list[dict[str, Any]]:
    """Return the most confident false negatives if `label` is True, and else false positives.

    The count per class is limited, so that one class cannot fill the section.
    """
    max_per_class = max(2, math.ceil(MAX_ERRORS / len(results.classes)))
    sign = 1 if label else -1
    errors = []
    class_columns = iterate_classes(results.probabilities, results.labels)
    for index, (image_indices, scores, is_positive) in enumerate(class_columns):
        name, is_predicted = results.classes[index], results.is_tagged[image_indices, index]
        rows = np.flatnonzero((is_positive == label) & (is_predicted != label))
        for row in rows[np.argsort(sign * scores[rows], kind="stable")[:max_per_class]]:
            errors.append((float(scores[row]), name, image_paths[image_indices[row]]))
    worst_errors = sorted(errors, key=lambda error: sign * error[0])[:MAX_ERRORS]
    thumbnails = _encode_thumbnails([path for _, _, path in worst_errors], THUMBNAIL_SIDE)
    return [
        {"probability": probability, "name": name, "path": path, "thumbnail": thumbnail}
        for (probability, name, path), thumbnail in zip(worst_errors, thumbnails, strict=True)
    ]


def _render_prompts(class_names: Sequence[str], pixels: np.ndarray) -> list[tuple[str, str]]:
    thumbnails = _encode_thumbnails(pixels[:MAX_PROMPTS], PROMPT_THUMBNAIL_SIDE)
    return list(zip(class_names, thumbnails, strict=False))


def _encode_thumbnails(sources: Iterable[ImageSource], side: int) -> list[str]:
    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(partial(_encode_thumbnail, side=side), sources))


def _encode_thumbnail(source: ImageSource, side: int) -> str:
    """Return a data URL, or "" for an unreadable image: the report is still useful without it."""
    try:
        image = load_image(source, min_side=side)
    except PhotoError:
        return ""
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=65, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
