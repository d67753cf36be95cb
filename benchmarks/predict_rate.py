"""How near `retina predict` comes to the rate of its network alone.

python benchmarks/predict_rate.py run/model.pth some_photos photos   # 12 megapixels each
python benchmarks/predict_rate.py run/model.pth some_photos video    # 1920 x 1080
python benchmarks/predict_rate.py tiled/model.pth some_photos map    # one compressed TIFF

The inputs are enlarged from your photos, so that the model finds things to draw. The network alone
is given images that are resized already. No row counts the time to load the model.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from retina_plugin import Detector, save_predictions
from retina_plugin.runtime.ahead import prepared
from retina_plugin.runtime.inputs import find_files
from retina_plugin.toolkit.video.files import read_frames, video_writer
from retina_plugin.toolkit.video.frames import Frame

ORIENTATION = 0x0112
QUARTER_TURN = 6


def make_photos(folder, originals, count):
    """As a phone saves them: about 3 MB each, and an upright one on its side with a tag."""
    grain = np.random.default_rng(0).integers(0, 6, (3024, 4032, 3), dtype=np.uint8)
    for number, pixels in enumerate(itertools.islice(originals, count)):
        exif = Image.Exif()
        if pixels.shape[0] > pixels.shape[1]:
            exif[ORIENTATION] = QUARTER_TURN
            pixels = cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE)
        photo = cv2.add(cv2.resize(pixels, (4032, 3024)), grain)
        Image.fromarray(photo).save(folder / f'{number:04}.jpg', quality=94, exif=exif)
    return sorted(folder.iterdir())


def make_video(folder, originals, count):
    scene = cv2.resize(next(originals), (1920 + 4 * count, 1080))
    with video_writer(folder / 'pan.mp4', (1920, 1080)) as write:
        for number in range(count):
            pixels = scene[:, 4 * number :][:, :1920]
            write(Image.fromarray(pixels), Frame(number, number / 25, 1 / 25))
    return [pixels for _, pixels in read_frames(str(folder / 'pan.mp4'))]


def make_map(folder, originals, count):
    across = round(count**0.5)
    patches = (cv2.resize(pixels, (400, 400)) for pixels in originals)
    rows = [np.hstack(list(itertools.islice(patches, across))) for _ in range(across)]
    tifffile.imwrite(folder / 'map.tif', np.vstack(rows), tile=(256, 256), compression='zlib')
    return [folder / 'map.tif']


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    cases = dict(photos=make_photos, video=make_video, map=make_map)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('model')
    parser.add_argument('photos')
    parser.add_argument('case', choices=cases)
    parser.add_argument('--count', type=int, default=48, help="Photos, frames or a map's patches.")
    parser.add_argument('--device')
    args = parser.parse_args()
    detector = Detector(args.model, device=args.device)
    paths = itertools.cycle(find_files([args.photos]))
    originals = (np.asarray(detector.open(path)) for path in paths)
    with tempfile.TemporaryDirectory() as name:
        inputs = Path(name, 'inputs')
        inputs.mkdir()
        images = cases[args.case](inputs, originals, args.count)
        views = [
            prepared(detector, detector.open(np.asarray(detector.open(one)))) for one in images
        ]

        def alone():
            return seconds(lambda: list(detector.results(views)))

        def command(**options):
            summary = save_predictions(
                args.model, inputs, Path(name, 'out'), device=args.device, **options
            )
            return summary.ms_per_image * len(images) / 1000

        detector(np.zeros((64, 64, 3), np.uint8))  # To warm up.
        before = alone()
        rows = {
            'Detector.stream': seconds(lambda: list(detector.stream(images))),
            'predict --no-pictures': command(no_pictures=True),
            'predict': command(),
        }
        network = (before + alone()) / 2
    for label, taken in {'the network alone': network, **rows}.items():
        each_ms = 1000 * taken / len(images)
        print(f'{label:22}{each_ms:9,.0f} ms an image {network / taken:6.0%} of its rate')


if __name__ == '__main__':
    main()
