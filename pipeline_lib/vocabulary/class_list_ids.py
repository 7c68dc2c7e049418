"""The stored ids of class list files.

A class list is the user's file, so its id is kept in a registry in the user's data directory. A list keeps
its id when it is edited, renamed or moved. Any other list gets a new id, which owns no keywords yet.
"""

import os
import uuid
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from pipeline_lib.store.cache import get_cache_directory
from pipeline_lib.store.file_identity import get_file_identity
from pipeline_lib.store.records import read_json, write_json
from pipeline_lib.vocabulary.class_list import read_class_list
from pipeline_lib.vocabulary.vocabulary import normalize_name

REGISTRY_NAME = "class-list-ids.json"


@dataclass(frozen=True)
class Registration:
    """A class list file as it was last seen."""

    id: str
    uri: str  # a file URI, since a path need not be valid Unicode
    file_identity: str | None
    class_keys: list[str]

    @property
    def path(self) -> Path:
        return Path.from_uri(self.uri)


def resolve_class_list_id(path: Path, *, register: bool = True) -> str:
    """Return the id of the class list file at `path`. With `register`, record a new or changed file."""
    path = path.resolve()
    class_keys = sorted(map(normalize_name, read_class_list(path).names))
    # A first id is derived, so that an unchanged list keeps it even in a container with no lasting home.
    first_id = uuid.uuid5(uuid.NAMESPACE_URL, repr((path.as_uri(), class_keys))).hex
    current = Registration(first_id, path.as_uri(), get_file_identity(path), class_keys)

    registry_path = get_data_directory(create=register) / REGISTRY_NAME
    with FileLock(registry_path.with_suffix(".lock")) if register else nullcontext():
        stored = read_json(registry_path)["class_lists"] if registry_path.exists() else []
        registrations = [Registration(**fields) for fields in stored]  # the most recently changed first
        previous = _find_registration(current, registrations)
        if previous:
            current = replace(current, id=previous.id)
        elif any(registration.id == first_id for registration in registrations):
            current = replace(current, id=uuid.uuid4().hex)
        if register and current != previous:
            others = [registration for registration in registrations if registration is not previous]
            write_json(registry_path, {"class_lists": [asdict(entry) for entry in [current, *others]]})
    return current.id


def _find_registration(current: Registration, registrations: list[Registration]) -> Registration | None:
    # A file whose classes were all replaced holds another list.
    class_keys = set(current.class_keys)
    candidates = [entry for entry in registrations if not class_keys.isdisjoint(entry.class_keys)]
    for candidate in candidates:  # the same file, wherever it is now
        if current.file_identity and candidate.file_identity == current.file_identity:
            return candidate
    for candidate in candidates:  # many editors save by replacing the file
        if candidate.uri == current.uri and not _was_renamed(candidate):
            return candidate
    for candidate in candidates:  # a move to another file system is a copy and a deletion
        is_missing = not os.path.lexists(candidate.path)
        if candidate.class_keys == current.class_keys and is_missing and not _was_renamed(candidate):
            return candidate
    return None


def _was_renamed(registration: Registration) -> bool:
    """Return whether the file has another name in its directory, not counting a backup such as `NAME~`."""
    if registration.file_identity is None:
        return False
    for sibling in registration.path.parent.glob("*"):
        with suppress(OSError):
            is_backup = sibling.name.startswith(registration.path.name)
            if not is_backup and get_file_identity(sibling) == registration.file_identity:
                return True
    return False


def get_data_directory(*, create: bool) -> Path:
    """Return the user's data directory, or the cache directory if that is missing or not writable."""
    directory = user_data_path("wordsight")
    if create:
        with suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory if os.access(directory, os.W_OK) else get_cache_directory()
