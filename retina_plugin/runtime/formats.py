"""The format of a model.pth and of an ONNX file, and how older metadata is brought to it.

Only the newest format is written. An older file is migrated once, as it is opened, so no other
code knows of formats. `modelfile.migration` does that for a model.pth.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from retina_plugin.errors import UserError
from retina_plugin.runtime.cap import COCO_CAP

FORMAT_VERSION = 4
_USUAL_THRESHOLD = 0.5  # At most. Over it, a threshold may owe its height to a cap.
_CAPPED_THRESHOLD = 0.9  # With no cap, next to no threshold comes out above this.


def require_known_format(version: Any, source: str) -> None:
    """Raise a UserError for a file in a format that this release can't read."""
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise UserError(
            f'{source} is in model format {version}, and this version reads formats 1 to '
            f'{FORMAT_VERSION}. Upgrade retina-plugin.'
        )


def migrated_metadata(values: Mapping[str, Any]) -> dict[str, Any]:
    """An ONNX file's parsed metadata, in the newest format."""
    values = dict(values)
    version = values['retina_format']
    if version == 1:
        values['reading'] = {}
    if version < FORMAT_VERSION and 'seen' not in values:
        values.update(before_seen(values['thresholds']))
    return values


def before_seen(thresholds: Mapping[str, float]) -> dict[str, Any]:
    """The `seen` and `thresholds` of a file from before models recorded their images.

    Those models were validated on each image's best 100 boxes. In a crowd these are all right, so
    the best threshold seemed to be the score of the 100th.
    """
    high = [name for name, value in thresholds.items() if value > _USUAL_THRESHOLD]
    capped = [name for name in high if thresholds[name] > _CAPPED_THRESHOLD]
    if high:
        lowered = f' Those of {capped[:5]} are lowered to {_USUAL_THRESHOLD}.' if capped else ''
        warnings.warn(
            f"This older model's thresholds for {high[:5]} were chosen under a cap of {COCO_CAP} "
            f'detections, and may be too high for a crowd.{lowered} To choose them again, train '
            'it for one more epoch with --load-from.',
            stacklevel=1,
        )
    return dict(seen=None, thresholds={**thresholds, **dict.fromkeys(capped, _USUAL_THRESHOLD)})
