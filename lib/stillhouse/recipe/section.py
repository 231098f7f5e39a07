"""What every part of a recipe has in common."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from stillhouse.errors import suggest


def _location(value: str) -> str:
    """Each of these slips would quietly make a local folder of that name, or store a secret."""
    if re.match(r"s3(:(?!//)|//)", value, re.IGNORECASE):
        raise ValueError("an S3 address starts with s3://.")
    if re.match(r"\w+://([^/]*:.*|[^/]*)@", value):
        raise ValueError("an address holds no credentials. Set AWS_* variables, or cluster.secret.")
    if re.match(r"~[^/]", value):
        raise ValueError("a path in the home folder starts with ~/.")
    if "\0" in value or re.search(r"\$\{\w+\}|^\$\w", value):
        raise ValueError("variables are not expanded. Write the path out, or pass it with --set.")
    return value


Location = Annotated[str, Field(min_length=1), AfterValidator(_location)]
Share = Annotated[float, Field(ge=0, lt=1)]
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"
Promoted = Annotated[str, Field(pattern=f"^{NAME}$")]
"""A name under the store's models/."""


def path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def keys_are_known(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return values
