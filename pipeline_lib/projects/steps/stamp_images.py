"""The stage `stamp_images`.

A few labelled images may be in a directory that is too large for DVC to hash. This stage runs every time,
and reads only the labels and the stat signatures of the listed files.
"""

from pathlib import Path

from pipeline_lib.projects.signatures import compute_image_set_signature, read_image_source
from pipeline_lib.store.atomic import write_atomically


def write_image_set_signature(role: str, output_file: Path) -> None:
    """Write the signature of the image set of `role`, or "none" if params.yaml has no such set."""
    source = read_image_source(role)
    signature = compute_image_set_signature(role, source) if source else "none"
    with write_atomically(output_file) as temporary_path:
        temporary_path.write_text(f"{signature}\n")
