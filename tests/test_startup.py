"""What a process does before its real work: imports, OpenMP's settings and notices."""

import logging
import os
import subprocess
import sys

import pytest

from pipeline_lib.backbones.text_encoder import MIN_LOGGED_TEXT_COUNT, TextEncoder


def run_python(code, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
    }
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=environment | variables, text=True).strip()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_openmp_spin_count_is_limited_unless_the_user_configures_it(variables, expected):
    assert (
        run_python("import os, wordsight; print(os.environ.get('GOMP_SPINCOUNT'))", **variables) == expected
    )


def test_parsing_a_command_imports_no_slow_library():
    libraries = {"torch", "numpy", "polars", "scipy", "onnxruntime", "pydantic"}
    assert (
        run_python(f"import sys, pipeline_lib.cli.main; print(list({libraries} & set(sys.modules)))") == "[]"
    )


def test_encoding_many_sentences_is_logged_only_on_a_cache_miss(backbones, tmp_path, caplog, monkeypatch):
    logger = logging.getLogger("pipeline_lib")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    encoder = TextEncoder(str(backbones["vit"]), tokens=False)
    texts = [f"sentence {index}" for index in range(MIN_LOGGED_TEXT_COUNT)]
    for _ in range(2):
        list(encoder.encode_cached(texts, tmp_path))
    assert caplog.messages == [f"Encoding {len(texts)} new sentences with {encoder.backbone}."]
