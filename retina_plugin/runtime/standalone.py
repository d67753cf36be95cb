"""A bundle's `predict.py`, which writes predictions.json for still images."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import cv2

from retina_plugin.errors import UserError, as_user_errors
from retina_plugin.files import atomic_write
from retina_plugin.messages import counted, warn
from retina_plugin.outputs import PREDICTIONS, Outputs
from retina_plugin.runtime.ahead import prepared, read_ahead
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.decoders import has_frames
from retina_plugin.runtime.images.input import parse_bands
from retina_plugin.runtime.images.raster import Raster, open_raster
from retina_plugin.runtime.inputs import find_files, is_video
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.runtime.predictor import Choices, Predictor
from retina_plugin.runtime.results import SOME_SKIPPED, entries, json_list
from retina_plugin.runtime.view import View


def main(model: Path) -> int:
    """Run the command line with this ONNX file, and give the exit status."""
    options = _parser().parse_args()
    # OpenCV would warn of each of a GeoTIFF's own tags.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    try:
        with as_user_errors():
            return _predict(model, options)
    except UserError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print('Stopped. Nothing was written.', file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=f'Find objects, and list them in {PREDICTIONS}.')
    parser.add_argument('images', nargs='+', metavar='IMAGES', help='Images, folders or globs.')
    parser.add_argument('--out', required=True, metavar='DIR', help='The folder to write in.')
    parser.add_argument(
        '--threshold', type=score, help="The lowest score, if not each class's own."
    )
    parser.add_argument('--tile', type=int, metavar='N', help='Read images by tiles of this side.')
    parser.add_argument('--bands', help='The bands for red, green and blue, such as 3,2,1.')
    parser.add_argument('--device', help='cpu, or with onnxruntime-gpu also cuda or cuda:N.')
    return parser


def score(word: str) -> float:
    """A number from 0 to 1. argparse's message has this function's name."""
    if not 0 <= float(word) <= 1:
        raise ValueError(word)
    return float(word)


def _predict(model: Path, options: argparse.Namespace) -> int:
    names = find_files(options.images)
    bands = options.bands and parse_bands(options.bands)
    choices = Choices(threshold=options.threshold, tile=options.tile, bands=bands)
    predictor = Predictor(OnnxNetwork(model, options.device), choices)
    out = Path(options.out).expanduser()
    images = 0
    detections = 0
    with Outputs(out, 'predict', [PREDICTIONS]), atomic_write(out / PREDICTIONS) as file:
        with json_list(file) as extend:
            for name, found in _results(predictor, names):
                extend(dict(file_name=name, **entry) for entry in entries(found, predictor.classes))
                images += 1
                detections += len(found)
        file.write(b'\n')
        if not images:
            raise UserError('None of the files could be read, so nothing was written.')
    print(f'{counted(detections, "detection")} in {counted(images, "image")}: {out / PREDICTIONS}')
    return SOME_SKIPPED if images < len(names) else 0


def _results(predictor: Predictor, names: Mapping[str, str]) -> Iterator[tuple[str, Boxes]]:
    """The name and the boxes of each image that can be read. A warning names any other."""

    def load(path: str) -> Raster | View | UserError:
        if is_video(path) or has_frames(path):
            return UserError(f'{path} has frames or pages, which need `retina predict`.')
        try:
            image = open_raster(path, predictor.input)
            image.check(predictor.input.tile)
            return prepared(predictor, image)
        except UserError as error:
            return error

    for name, image in zip(names.values(), read_ahead(predictor, load, names)):
        if isinstance(image, UserError):
            warn(f'Skipped: {image}')
            continue
        found, _ = next(predictor.detect([image]))
        if found.capped:
            warn(f'The cap on detections may have cut some off in {name}. {predictor.cap_advice}')
        yield name, found
