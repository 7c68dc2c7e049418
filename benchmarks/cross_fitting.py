"""The speed of `calibrate` and `check` on cached images: `python -m benchmarks.cross_fitting CLASSES LABELS`.

The images of LABELS are repeated as distinct placeholder files, whose features are put in a temporary cache.
Placeholders cannot be decoded, so the times exclude the duplicate search: see `benchmarks.duplicates`.
"""

from pathlib import Path

from benchmarks.evaluate import iter_cached_sets, measure_command
from benchmarks.harness import print_table
from stages.common import run_script

IMAGE_COUNTS = (2500, 10_000)


def main(classes: Path, labels: Path) -> None:
    for image_count, tagger_directory, directory in iter_cached_sets(classes, labels, IMAGE_COUNTS):
        for command, output_name in (("calibrate", "calibrated"), ("check", "issues.csv")):
            usage = measure_command(
                command, tagger_directory, directory / "labels.csv", "-o", directory / output_name
            )
            print_table(f"{command}, {image_count} images", [usage])


if __name__ == "__main__":
    run_script(main)
