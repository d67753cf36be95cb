"""Data sets with COCO's layout, image sizes, classes and density of boxes, made from photographs.

Each image is a collage of patches, drawn from thousands, so no two images are copies of each other.
Encoding 118,000 of them would take many minutes. But the data between two restart markers of a JPEG
file stands alone, so each patch is encoded once, and an image is put together from encoded rows.
"""

import json
import re
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from mmdet.datasets import CocoDataset

PATCH = 160  # A patch's side, in pixels.
BLOCK = 16  # The side of the blocks that a JPEG file is coded in.
BOXES_PER_IMAGE = 7.3
POLYGON_POINTS = 28  # With these, an annotation takes about as many bytes as one of COCO's.
CROWD_SHARE = 0.012
CLASSES = CocoDataset.METAINFO['classes']

_ENCODING = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_RST_INTERVAL, PATCH // BLOCK]
_RESTART = re.compile(b'\xff[\xd0-\xd7]')
_RESTARTS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
_START_OF_SCAN = b'\xff\xda'
_END_OF_IMAGE = b'\xff\xd9'


def write_data(root: Path, photographs: Path, train_images: int, val_images: int) -> None:
    """Write `root/data/coco`, where the COCO configs look for it."""
    rng = np.random.default_rng(0)
    patches = encoded_patches(photographs, rng)
    folder = root / 'data' / 'coco'
    (folder / 'annotations').mkdir(parents=True, exist_ok=True)
    splits = {'train2017': range(train_images)}
    splits['val2017'] = range(train_images, train_images + val_images)
    for split, image_ids in splits.items():
        (folder / split).mkdir(exist_ok=True)
        images = []
        for image_id in image_ids:
            height, width = random_size(rng)
            name = f'{image_id:012}.jpg'
            (folder / split / name).write_bytes(collage(patches, height, width, rng))
            images.append(dict(id=image_id, file_name=name, height=height, width=width))
        write_annotations(folder / 'annotations' / f'instances_{split}.json', images, rng)


def random_size(rng: np.random.Generator) -> tuple[int, int]:
    """A (height, width). As in COCO, a few sizes are common, and a quarter of images stand up."""
    kind = rng.random()
    if kind < 0.3:
        return 480, 640
    if kind < 0.55:
        return 427, 640
    if kind < 0.75:
        return int(rng.integers(320, 641)), 640
    if kind < 0.9:
        return 640, 480
    return int(rng.integers(500, 641)), 480


def encoded_patches(photographs: Path, rng: np.random.Generator) -> list[list[bytes]]:
    """Sixteen patches of each JPEG file under a folder. A patch is its encoded rows of blocks."""
    patches = []
    for path in sorted(photographs.rglob('*.jpg')):
        pixels = cv2.resize(cv2.imread(str(path)), (640, 480), interpolation=cv2.INTER_AREA)
        for _ in range(16):
            top = rng.integers(480 - PATCH)
            left = rng.integers(640 - PATCH)
            _, scan = encode(pixels[top : top + PATCH, left : left + PATCH])
            patches.append(_RESTART.split(scan))
    if not patches:
        raise SystemExit(f'There is no .jpg file under {photographs}.')
    return patches


def encode(pixels: np.ndarray) -> tuple[bytes, bytes]:
    """A JPEG file's header, and its coded pixels."""
    content = cv2.imencode('.jpg', pixels, _ENCODING)[1].tobytes()
    length_at = content.index(_START_OF_SCAN) + 2
    scan_at = length_at + int.from_bytes(content[length_at : length_at + 2], 'big')
    return content[:scan_at], content[scan_at:].removesuffix(_END_OF_IMAGE)


@cache
def header_for(height: int, width: int) -> bytes:
    return encode(np.zeros((height, width, 3), np.uint8))[0]


def collage(patches: list[list[bytes]], height: int, width: int, rng: np.random.Generator) -> bytes:
    """A JPEG file of random patches. Its width must be a multiple of theirs."""
    grid = rng.integers(len(patches), size=(-(-height // PATCH), width // PATCH)).tolist()
    rows = []
    for top in range(0, height, BLOCK):
        grid_row, within_patch = divmod(top, PATCH)
        rows += [patches[index][within_patch // BLOCK] for index in grid[grid_row]]
    pieces = [header_for(height, width)]
    for number, row in enumerate(rows):
        pieces += [row, _RESTARTS[number % 8]]
    pieces[-1] = _END_OF_IMAGE
    return b''.join(pieces)


def write_annotations(path: Path, images: list[dict], rng: np.random.Generator) -> None:
    """Random boxes. Each has a polygon, which nothing here uses but every reader must get past."""
    counts = rng.geometric(1 / BOXES_PER_IMAGE, len(images))
    owners = np.repeat(np.arange(len(images)), counts)
    sizes = np.array([(image['width'], image['height']) for image in images])[owners]
    # Sides run from 2% to 80% of the image's, evenly in their logarithm.
    shares = 0.02 * 40 ** rng.random((len(owners), 1)) * rng.uniform(0.7, 1.2, sizes.shape)
    sides = sizes * shares
    corners = (sizes - sides) * rng.random(sizes.shape)
    boxes = (np.floor(100 * np.hstack([corners, sides])) / 100).tolist()
    frequencies = 1 / np.arange(1, len(CLASSES) + 1)
    labels = rng.choice(len(CLASSES), len(owners), p=frequencies / frequencies.sum()).tolist()
    crowds = (rng.random(len(owners)) < CROWD_SHARE).tolist()
    points = rng.uniform(0, 480, (1000, 1, 2 * POLYGON_POINTS)).round(2)
    polygons = [json.dumps(polygon) for polygon in points.tolist()]

    categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
    with path.open('w') as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}')
        file.write(', "annotations": [')
        for number, (owner, box, label, crowd) in enumerate(zip(owners, boxes, labels, crowds)):
            file.write(', ' if number else '')
            file.write(
                f'{{"segmentation": {polygons[number % len(polygons)]}, '
                f'"area": {0.55 * box[2] * box[3]}, "iscrowd": {int(crowd)}, '
                f'"image_id": {images[owner]["id"]}, "bbox": {box}, '
                f'"category_id": {label + 1}, "id": {number + 1}}}'
            )
        file.write(']}')
