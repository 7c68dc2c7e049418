"""How well the plausibility score separates possible scenes from impossible ones.

Both sentence files are model-written and model-labelled. The prompt and the threshold are chosen on
plausibility_dev.csv; plausibility_test.csv is only for reporting.
"""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from pipeline_lib.captions.plausibility import PlausibilityParams, score_plausibility
from pipeline_lib.projects.steps.context import get_project_cache_directory, read_param
from pipeline_lib.store.text_tables import read_rows
from stages.common import run_script

TEST_SENTENCES = Path(__file__).with_name("plausibility_test.csv")


def measure(sentences: Path, settings: PlausibilityParams) -> list[dict[str, Any]]:
    texts, labels = zip(*read_rows(sentences)[1:], strict=True)
    plausible = np.array(labels) == "1"
    scores = np.array(
        [
            1 if p is None else p
            for p in score_plausibility(texts, settings.llm, get_project_cache_directory())
        ]
    )
    kept = scores >= settings.threshold
    return [
        {
            "model": settings.llm.model,
            "sentences": len(texts),
            "auc": round(float(roc_auc_score(plausible, scores)), 3),
            "plausible_kept": round(float(kept[plausible].mean()), 3),
            "impossible_kept": round(float(kept[~plausible].mean()), 3),
        }
    ]


def main(sentences: Path = TEST_SENTENCES) -> None:
    print(*measure(sentences, read_param("plausibility", PlausibilityParams)), sep="\n")


if __name__ == "__main__":
    run_script(main)
