"""`wordsight untag`: removes wordsight's keywords from sidecars."""

from pipeline_lib.cli.options import LocalImagesArgument
from pipeline_lib.errors import InputError


def run_untag(images: LocalImagesArgument) -> None:
    """Remove the keywords that `tag --xmp` added to sidecars.

    Other keywords are kept. The exit status is 3 if some sidecars could not be updated.
    """
    from pipeline_lib.cli.progress import ProgressReporter
    from pipeline_lib.photos.discovery import SIDECAR, find_images
    from pipeline_lib.xmp.files import SidecarLocator
    from pipeline_lib.xmp.sidecars import remove_keywords

    progress, locator = ProgressReporter(), SidecarLocator()
    keyword_count = image_count = 0
    for image_path in progress.track_images(find_images(images, progress.skipped)):
        try:
            removed_count = remove_keywords(image_path, locator)
        except (InputError, OSError) as error:
            progress.report_failure(f"the sidecar of {image_path}: {error}")
            continue
        keyword_count += removed_count
        image_count += removed_count > 0
    del progress.skipped.counts[SIDECAR]  # they are the files that this command updates
    raise progress.report_summary(f"{keyword_count} keywords removed from {image_count} images")
