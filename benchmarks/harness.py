"""Shared benchmark utilities: timing, subprocesses with their own peak memory, and Markdown tables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline_lib.settings import read_section

type Row = dict[str, Any]

# A child inherits its parent's peak memory, so commands are started from this small process.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
MAX_RSS_UNITS_PER_GB = 1e9 if sys.platform == "darwin" else 1e6


def read_project_section(project: Path, key: str, section_type: Any = Any) -> Any:
    return read_section(project / "params.yaml", key, section_type)


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function` and its duration in seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def run_command(*arguments: object, cwd: Path | None = None, **environment: str) -> tuple[str, Row]:
    """Run a command, and return its standard output and a row with its times and peak memory."""
    command = [str(argument) for argument in arguments]
    process = subprocess.run(
        [sys.executable, "-c", LAUNCHER_SCRIPT, *command],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )
    if process.returncode:
        raise SystemExit(f"failed: {' '.join(command)}\n{process.stdout}")
    *output_lines, usage = process.stdout.splitlines()
    seconds, cpu_seconds, max_rss = map(float, usage.split())
    row = {"seconds": seconds, "CPU seconds": cpu_seconds, "peak GB": max_rss / MAX_RSS_UNITS_PER_GB}
    return "\n".join(output_lines), row


def run_isolated(function: Callable[..., Row], *arguments: object, **environment: str) -> Row:
    """Call `function` in a new process, and add its peak memory. The arguments arrive as strings."""
    script = (
        f"import json, sys, {function.__module__} as module; "
        f"print(json.dumps(module.{function.__name__}(*sys.argv[1:])))"
    )
    output, usage = run_command(sys.executable, "-c", script, *arguments, **environment)
    return json.loads(output.splitlines()[-1]) | {"peak GB": usage["peak GB"]}


def print_table(title: str, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[_format_cell(row.get(column, "")) for column in columns] for row in rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def add_speed_ratios(rows: list[Row], rate_column: str) -> list[Row]:
    """Add a column with the first row's rate divided by each row's."""
    return [row | {"first row is faster by": rows[0][rate_column] / row[rate_column]} for row in rows]


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2f}" if abs(value) < 100 else f"{value:.0f}"
