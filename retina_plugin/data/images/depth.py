"""Working out one scaling for a training set's 16-bit and float images."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.input import Input, Scaling
from retina_plugin.runtime.images.raster import chosen_bands, open_raster, scaling_of
from retina_plugin.runtime.images.values import DamagedImage

_LOOKED_AT = 2000  # Images whose header is read.
_MEASURED = 64  # Deep images whose values are.


def survey(
    training: Iterable[str], bands: Sequence[int] | None, others: Iterable[str] = ()
) -> Scaling | None:
    """The scaling for the `training` images, or None if they are all 8-bit.

    Images that can't be read are passed over: loading the data names them.

    Raises:
        UserError: Which bands to use is not settled, in these or in the `others`.
    """
    deep = [path for path in _spread(sorted(training), _LOOKED_AT) if _is_deep(path, bands)]
    for path in _spread(list(others), _LOOKED_AT):
        _is_deep(path, bands)
    probes = []
    for path in _spread(deep, _MEASURED):
        with suppress(DamagedImage):
            probes.append(open_raster(path, Input().changed(bands=bands)).probe())
    return scaling_of(probes) if probes else None


def _spread(paths: list[str], count: int) -> list[str]:
    return paths[:: max(-(-len(paths) // count), 1)]


def _is_deep(path: str, bands: Sequence[int] | None) -> bool:
    with suppress(DamagedImage), open_file(path) as image:
        chosen_bands(path, image.shape[2], image.colours, bands)
        return image.header.deep
    return False
