"""Reports the progress and the failures of a command on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import typer
from tqdm import tqdm

from pipeline_lib.photos import escape_control_characters
from pipeline_lib.photos.discovery import SkippedFiles

PARTIAL_FAILURE_EXIT_CODE = 3  # 1 is a fatal error, and 2 is a usage error
LOG_INTERVAL_SECONDS = 30


@dataclass
class ProgressReporter:
    """Counts the files that a command skips or fails on."""

    skipped: SkippedFiles = field(default_factory=SkippedFiles)
    failure_count: int = 0

    def track_images[T](self, images: Iterable[T], description: str = "processed") -> Iterator[T]:
        """Yield `images` with a progress bar in a terminal, and otherwise with a periodic log line.

        No total is shown, because counting the files would delay the first result.
        """
        is_terminal, last_log_time = sys.stderr.isatty(), time.monotonic()
        with tqdm(
            images, description, unit=" images", leave=False, miniters=1, disable=not is_terminal
        ) as bar:
            for count, image in enumerate(bar, 1):
                yield image
                if not is_terminal and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                    last_log_time = time.monotonic()
                    print(f"{count} images {description}", file=sys.stderr)

    def report_failure(self, error: object) -> None:
        self.failure_count += 1
        tqdm.write(escape_control_characters(f"failed: {error}"), file=sys.stderr)

    def report_summary(self, summary: str) -> typer.Exit:
        """Print the skipped files, `summary` and the failure count, and return the exit to raise."""
        for error in self.skipped.unreadable:
            self.report_failure(error)
        if self.skipped.counts:
            print_notice(self.skipped.format_summary())
        print_notice(f"{summary}, {self.failure_count} failed")
        return typer.Exit(PARTIAL_FAILURE_EXIT_CODE if self.failure_count else 0)


def print_notice(message: str) -> None:
    """Print `message` as one line on standard error."""
    print(escape_control_characters(message), file=sys.stderr)
