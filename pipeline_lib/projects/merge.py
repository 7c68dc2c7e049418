"""A three-way merge of nested mappings: the old defaults, the user's values, and the new defaults."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline_lib.projects.yaml_text import KeyPath

ABSENT: Any = object()


@dataclass
class ThreeWayMerger:
    """Applies new defaults to the values that the user has not set, added or deleted."""

    atomic_paths: set[KeyPath] = field(default_factory=set)  # mappings that are not merged key by key
    merge_lists_as_sets: bool = False
    removed_values: dict[KeyPath, Any] = field(default_factory=dict)  # the user's values for removed keys
    conflicts: dict[KeyPath, Any] = field(default_factory=dict)  # new defaults that the user's value overrode

    def merge(self, old: Any, user: Any, new: Any, key_path: KeyPath = ()) -> Any:
        """Return the merged value, and update `removed_values` and `conflicts`."""
        if user in (old, new):
            return new
        if new == old or user is ABSENT:
            return user
        if new is ABSENT:
            self.removed_values |= find_differences(old, user, key_path)
            return ABSENT
        if isinstance(user, Mapping) and isinstance(new, Mapping) and key_path not in self.atomic_paths:
            return self._merge_mappings(old if isinstance(old, Mapping) else {}, user, new, key_path)
        if self.merge_lists_as_sets and all(isinstance(value, list) for value in (old, user, new)):
            default_items = [item for item in new if item in user or item not in old]
            return default_items + [item for item in user if item not in old and item not in new]
        self.conflicts[key_path] = new
        return user

    def _merge_mappings(self, old: Mapping, user: Mapping, new: Mapping, key_path: KeyPath) -> dict:
        merged = {
            key: self.merge(
                old.get(key, ABSENT), user.get(key, ABSENT), new.get(key, ABSENT), (*key_path, key)
            )
            for key in {**new, **user}
        }
        return {key: value for key, value in merged.items() if value is not ABSENT}


def find_differences(base: Any, other: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of each leaf of `other` that differs from `base` or is missing there."""
    if isinstance(base, Mapping) and isinstance(other, Mapping):
        for key, value in other.items():
            yield from find_differences(base.get(key, ABSENT), value, (*key_path, key))
    elif base != other:
        yield key_path, other


def get_nested_value(values: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path` in nested mappings, or None if there is none."""
    for key in key_path:
        values = values.get(key) if isinstance(values, Mapping) else None
    return values
