"""A bundle's `predict.py`, which writes predictions.json for still images.

Its journal has a line for each input. With no library to lock the folder, the journal is held open
instead, so that a second job there, which sets the first aside, gets none of its lines.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import cv2

from retina_plugin.errors import UserError, as_user_errors
from retina_plugin.files import atomic_write, writing
from retina_plugin.messages import counted, warn
from retina_plugin.outputs import PREDICTIONS, Outputs
from retina_plugin.runtime.ahead import prepared, read_ahead
from retina_plugin.runtime.images.decoders import has_frames
from retina_plugin.runtime.images.input import parse_bands
from retina_plugin.runtime.images.raster import Raster, open_raster
from retina_plugin.runtime.inputs import find_files, is_video
from retina_plugin.runtime.job_folder import JOURNAL_FILE, JobFolder, checksum
from retina_plugin.runtime.json_lines import Entry, read_lines, write_line
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.runtime.predictor import Choices, Predictor
from retina_plugin.runtime.results import SOME_SKIPPED, entries, json_list
from retina_plugin.runtime.view import View

_BETWEEN_LINES = 30  # Seconds, for progress.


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
    parser.add_argument('--resume', action='store_true', help='Go on with a job that was stopped.')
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
    Outputs(out, 'predict', [PREDICTIONS], inputs=names).check()
    settings = {
        'The program': "a bundle's predict.py",
        'The model': checksum(str(model)),
        '--threshold': options.threshold,
        '--tile': options.tile,
        '--bands': bands,
    }
    folder = JobFolder(out, settings, names)
    folder.open(options.resume)
    with open(folder.path / JOURNAL_FILE, 'a+b') as journal:
        try:
            _complete(journal, predictor, names)
        except KeyboardInterrupt:
            images, _ = _write_predictions(journal, folder.path)
            folder.say_what_is_kept(counted(images, 'image'))
            raise
        images, detections = _write_predictions(journal, folder.path)
    if not images:
        folder.remove()
        raise UserError('None of the files could be read, so nothing was written.')
    Outputs(out, 'predict', inputs=names).move_in(folder.path, {PREDICTIONS: PREDICTIONS})
    folder.remove()
    print(f'{counted(detections, "detection")} in {counted(images, "image")}: {out / PREDICTIONS}')
    return SOME_SKIPPED if images < len(names) else 0


def _complete(journal: BinaryIO, predictor: Predictor, names: Mapping[str, str]) -> None:
    """Add a line for each input that the journal lacks."""
    first = 0
    length = 0
    for entry, end in _in_order(journal):
        first = entry['input'] + 1
        length = end
    journal.truncate(length)
    paths = itertools.islice(names, first, None)
    start = time.monotonic()
    last_line = start
    for number, rows in enumerate(_rows(predictor, paths, names), first):
        with writing(journal.name):
            write_line(journal, dict(input=number, rows=rows))
        if time.monotonic() > last_line + _BETWEEN_LINES:
            print(f'Detecting: {number + 1:,} of {len(names):,}', file=sys.stderr, flush=True)
            last_line = time.monotonic()
    if first < len(names):
        ms_per_image = 1000 * (time.monotonic() - start) / (len(names) - first)
        print(f'Speed: {ms_per_image:,.1f} ms an image.')


def _in_order(journal: BinaryIO) -> Iterator[tuple[Entry, int]]:
    """Each input's line once, even if two jobs were resumed together."""
    wanted = 0
    for entry, end in read_lines(journal):
        if entry['input'] == wanted:
            yield entry, end
            wanted += 1


def _write_predictions(journal: BinaryIO, folder: Path) -> tuple[int, int]:
    """Write the journal's rows in `folder`, and give the numbers of images and of detections."""
    images = 0
    detections = 0
    with atomic_write(folder / PREDICTIONS) as file:
        with json_list(file) as extend:
            for entry, _ in _in_order(journal):
                if entry['rows'] is not None:
                    extend(entry['rows'])
                    images += 1
                    detections += len(entry['rows'])
        file.write(b'\n')
    return images, detections


def _rows(
    predictor: Predictor, paths: Iterable[str], names: Mapping[str, str]
) -> Iterator[list[Entry] | None]:
    """Each image's rows of predictions.json. One that can't be read gives None and a warning."""

    def load(path: str) -> tuple[str, Raster | View | UserError]:
        if is_video(path) or has_frames(path):
            return path, UserError(f'{path} has frames or pages, which need `retina predict`.')
        try:
            image = open_raster(path, predictor.input)
            image.check(predictor.input.tile)
            return path, prepared(predictor, image)
        except UserError as error:
            return path, error

    for path, image in read_ahead(predictor, load, paths):
        if isinstance(image, UserError):
            warn(f'Skipped: {image}')
            yield None
            continue
        name = names[path]
        found, _ = next(predictor.detect([image]))
        del image  # Or a large map's pixels would be held while the next is read.
        if found.capped:
            warn(f'The cap on detections may have cut some off in {name}. {predictor.cap_advice}')
        yield [dict(file_name=name, **entry) for entry in entries(found, predictor.classes)]
