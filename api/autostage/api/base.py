"""Base classes that fix how every resource and document is spelled, validated and versioned."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from autostage.api.errors import UserError


class Contract(BaseModel):
    """A model that passes between processes: snake_case in Python, camelCase in JSON.

    Unknown keys are dropped, so a writer may add a field that a reader can do without, and a stored document
    still opens after one of its fields is removed.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )


class Versioned(Contract):
    """A document with a format version, because it is stored or passes between releases."""

    READS: ClassVar[tuple[int, ...]] = (1,)
    """The format versions that this release can read."""
    REMEDY: ClassVar[str] = "use the same release on both sides"

    version: int = 1
    """Goes up whenever a reader of the previous format would misread this one."""

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Parse a document, checking its version before its fields."""
        document: Any = json.loads(text)
        version = document.get("version") if isinstance(document, dict) else None
        if version not in cls.READS:
            raise UserError(
                f"this {cls.__name__} has format version {version!r:.20}, and this release of autostage "
                f"reads {', '.join(map(str, cls.READS))}; {cls.REMEDY}",
                "VersionMismatch",
            )
        return cls.model_validate(document)
