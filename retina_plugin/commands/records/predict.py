"""The options of `retina predict`."""

from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.options import PATH, Kind, argument, several, switch
from retina_plugin.toolkit.predict.options import Detecting
from retina_plugin.toolkit.predict.wanted import Wanted

_INPUT = Kind(
    "a path, or a camera's number or address",
    lambda given: str(given) if type(given) is int else PATH.clean(given),
    PATH.parsing,
)


@dataclass(frozen=True)
class Predict(Wanted, Detecting, Command):
    """Find objects in images, videos or a camera's frames, and save the boxes and drawn pictures.

    A file that can't be read is named in a warning, and counted in the result.
    """

    module = 'predict'
    words = ('checkpoint', 'inputs')

    inputs: tuple[str, ...] = argument(
        "Images, videos, folders, globs or 'demo'. Or a camera's number, or a stream's address.",
        several(_INPUT),
    )
    out: str = argument('The folder that the outputs go in.', PATH, metavar='DIR')
    resume: bool = switch('Go on with the job that was stopped in that folder.')

    @property
    def needs_mmdetection(self) -> bool:
        return not self.is_onnx
