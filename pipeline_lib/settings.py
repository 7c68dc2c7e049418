"""Typed parameters. Each section of params.yaml has a model beside the code that uses it."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from pipeline_lib.errors import InputError


class Settings(BaseModel):
    """The base class of parameter sections. Instances are immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def validate_value[T](value_type: type[T], value: Any, location: str) -> T:
    """Return `value` as a `value_type`, or raise an InputError that names each invalid field.

    `location` is the prefix of the field names in the message.
    """
    try:
        return TypeAdapter(value_type).validate_python(value)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            field_name = ".".join([location, *map(str, detail["loc"])])
            problems.append(f"{field_name}: {detail['msg']}")
        raise InputError("; ".join(problems)) from None


def read_section[T](file: Path, key: str, value_type: type[T], *, default: T | None = None) -> T:
    """Read and validate the top-level section `key` of a YAML file. It is optional if it has a `default`."""
    sections = yaml.safe_load(file.read_bytes())
    if key not in sections:
        if default is not None:
            return default
        raise InputError(f"{file} has no section '{key}'")
    return validate_value(value_type, sections[key], f"{file}: {key}")
