"""Private names: a registry takes the modules to import, its `locations`, only as it is made."""

from typing import Any


def add_locations(registry: Any, modules: list[str]) -> None:
    """Have the registry import these modules too, before its next look-up."""
    registry._locations = [*registry._locations, *modules]
    registry._imported = False
