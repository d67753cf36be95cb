"""The result of a command that writes its findings as JSON."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    """The `values` that a command wrote as JSON. It prints as the command's summary."""

    values: dict[str, Any]
    summary: str

    def __repr__(self) -> str:
        return self.summary
