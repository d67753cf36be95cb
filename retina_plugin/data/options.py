"""How to read a data set, beyond where it is."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class DataOptions:
    """Each field is a flag, and a keyword of `load_data`, `RetinaDataset` and the API's calls.

    Attributes:
        format: 'coco', 'voc', 'csv', 'yolo' or 'geojson', where the path leaves that open.
        images: The folder that holds the images, where they are not near the annotations.
        val_data: Another data set, which becomes the 'val' split.
        class_file: The file that names the classes of CSV or YOLO data, or 'none' for no file.
        class_field: The CSV column or GeoJSON property that holds the class.
    """

    format: str | None = None
    images: str | None = None
    val_data: str | None = None
    class_file: str | None = None
    class_field: str | None = None

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}
