"""Everything about a model, but its weights, that turns an image into detections."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from retina_plugin.errors import UserError
from retina_plugin.runtime.cap import without_capped
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.images.input import READING, Input
from retina_plugin.runtime.images.resizing import ResizeRule

# Of the metadata in an ONNX file. The oldest that can say it all is written.
FORMAT, FORMAT_2, FORMAT_3 = '1', '2', '3'


@dataclass(frozen=True)
class Settings:
    """What a model.pth and an ONNX file both say about their model.

    Attributes:
        thresholds: The score chosen on validation data, for the classes that have one.
        has_nms: The network's output is detections, not candidates.
        seen: As in `ModelFile`.
    """

    classes: list[str]
    thresholds: dict[str, float]
    input: Input
    decoding: Decoding
    has_nms: bool = False
    seen: str | None = field(default='', repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, 'thresholds', without_capped(self.thresholds, self.seen))

    def to_metadata(self) -> dict[str, str]:
        """One JSON value a field. The input has two: `resize` and `reading`."""
        values, rule = asdict(self), self.input.resize
        given, values['resize'] = values.pop('input'), rule and rule.as_dict()
        plain = not self.input.given(READING) and (rule is None or rule.is_plain)
        if self.seen or not plain:
            values['reading'] = {name: given[name] for name in READING}
        texts = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
        return {'retina_format': FORMAT_3 if self.seen else FORMAT if plain else FORMAT_2, **texts}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: str) -> 'Settings':
        """Undo `to_metadata`.

        Raises:
            UserError: The metadata is absent or damaged. The message names `source`.
        """
        if metadata.get('retina_format') not in (FORMAT, FORMAT_2, FORMAT_3):
            raise UserError(
                f'{source} was not written by this version of `retina export`, so its classes and '
                'resize rule are unknown. Export the model.pth again.'
            )
        try:
            if metadata['retina_format'] == FORMAT:
                metadata = {**metadata, 'reading': '{}'}
            keys = 'classes', 'thresholds', 'resize', 'decoding', 'has_nms', 'reading'
            classes, thresholds, rule, decoding, has_nms, reading = (
                json.loads(metadata[key]) for key in keys
            )
            if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
                raise TypeError('classes is not a list of names')
            return cls(
                classes=classes,
                thresholds={name: float(value) for name, value in thresholds.items()},
                input=Input(**reading, resize=rule and ResizeRule.from_dict(rule)),
                decoding=Decoding(**decoding),
                has_nms=bool(has_nms),
                seen=json.loads(metadata.get('seen', 'null')),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'The metadata of {source} is damaged ({error}). Export the model.pth again.'
            ) from error
