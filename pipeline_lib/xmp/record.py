"""The state that wordsight stores in a sidecar, so that it moves with the file."""

from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

RECORD_PROPERTY = "wordsight:Record"
FORMAT_VERSION: Final = 2

type StoredKeyword = Annotated[tuple[str, ...], Field(min_length=1)]


class SidecarRecord(BaseModel):
    """The JSON value of `RECORD_PROPERTY`. The field names are a file format.

    Attributes:
        image_suffix: The suffix of the image that the sidecar describes.
        is_created: Whether wordsight created the file.
        inherits_metadata: Whether wordsight maintains copies of the metadata that the file hides.
        claims: Each tagger's current keywords, by tagger id.
        added_keywords: The claimed keywords that wordsight inserted. Only these are ever removed.
        rejected_names: The case-folded names of claimed keywords that the user deleted.
        user_subjects: The user's case-folded `dc:subject` items that equal a level of an added keyword.
        managed_lists: The keyword lists that wordsight created and the user has not edited since.
        list_snapshots: The content of each keyword list after the last update, to detect edits.
        inherited_keywords: The inherited keywords at the last update, to detect edits.
        copied_digests: The digest of each inherited property when it was copied.
    """

    model_config = ConfigDict(extra="forbid")

    format_version: Literal[2] = FORMAT_VERSION
    image_suffix: str = ""
    is_created: bool = False
    inherits_metadata: bool = False
    claims: dict[str, list[StoredKeyword]] = {}
    added_keywords: list[StoredKeyword] = []
    rejected_names: list[str] = []
    user_subjects: list[str] = []
    managed_lists: list[str] = []
    list_snapshots: dict[str, list[StoredKeyword]] = {}
    inherited_keywords: list[StoredKeyword] = []
    copied_digests: dict[str, str] = {}
