"""Everything about a model, but its weights, that turns an image into detections."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from retina_plugin.errors import UserError
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.formats import FORMAT_VERSION, migrated_metadata, require_known_format
from retina_plugin.runtime.images.input import READING, Input
from retina_plugin.runtime.images.resizing import ResizeRule
from retina_plugin.runtime.path import DEFAULT_THRESHOLD

_FORMAT_KEY = 'retina_format'
_KEYS = (_FORMAT_KEY, 'classes', 'thresholds', 'resize', 'reading', 'decoding', 'has_nms', 'seen')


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

    def default_thresholds(self) -> dict[str, float]:
        """The lowest score that is kept of each class, in label order, unless a user chooses."""
        floor = self.decoding.min_score
        return {
            name: max(self.thresholds.get(name, DEFAULT_THRESHOLD), floor) for name in self.classes
        }

    def to_metadata(self) -> dict[str, str]:
        """An ONNX file's metadata, in which each value is JSON."""
        rule = self.input.resize
        values = asdict(self)
        whole_input = values.pop('input')
        values['reading'] = {name: whole_input[name] for name in (*READING, 'views')}
        values['resize'] = rule and rule.as_dict()
        values[_FORMAT_KEY] = FORMAT_VERSION
        return {key: json.dumps(values[key], ensure_ascii=False) for key in _KEYS}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: str) -> 'Settings':
        """Undo `to_metadata`, of this release or an earlier one.

        Raises:
            UserError: The metadata is absent, damaged or too new. The message names `source`.
        """
        if _FORMAT_KEY not in metadata:
            raise UserError(
                f'{source} was not written by `retina export`, so its classes and resize rule are '
                'unknown. Export the model.pth again.'
            )
        version = metadata[_FORMAT_KEY]
        require_known_format(int(version) if version.isdecimal() else version, source)
        try:
            stored = {key: json.loads(metadata[key]) for key in _KEYS if key in metadata}
            values = migrated_metadata(stored)
            classes = values['classes']
            if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
                raise TypeError('classes is not a list of names')
            rule = values['resize'] and ResizeRule.from_dict(values['resize'])
            return cls(
                classes=classes,
                thresholds={name: float(value) for name, value in values['thresholds'].items()},
                input=Input(**values['reading'], resize=rule),
                decoding=Decoding(**values['decoding']),
                has_nms=bool(values['has_nms']),
                seen=values['seen'],
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'The metadata of {source} is damaged ({error}). Export the model.pth again.'
            ) from error
