"""Drawn photographs and a fixed camera's frames, saved as splits in any size and quality."""

from functools import reduce

import numpy as np
from PIL import Image, ImageDraw

from retina_plugin.data.labels.records import followed_by, plain_split

SIZE = (320, 240)


def shot(ground, boxes, noise=0, seed=0):
    """(image, boxes): red objects, as light as the ground, with a sensor's `noise`."""
    cells = np.random.default_rng(ground).integers(70, 150, (6, 8, 3), np.uint8)
    image = Image.fromarray(cells).resize(SIZE, Image.BICUBIC)
    for x1, y1, x2, y2 in boxes:
        ImageDraw.Draw(image).ellipse((x1, y1, x2 - 1, y2 - 1), (225, 50, 45))
    if noise:
        noisy = np.random.default_rng(seed).normal(np.asarray(image), noise)
        image = Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))
    return image, boxes


def photos(numbers):
    """Each has its own ground, and two objects."""
    made = []
    for number in numbers:
        left, right, top, bottom = np.random.default_rng(number).integers(0, 120, 4).tolist()
        boxes = [(left, top, left + 36, top + 36), (160 + right, bottom, 196 + right, bottom + 36)]
        made.append(shot(100 + number, boxes))
    return made


def frames(numbers, side=8, still=(), noise=0):
    """One ground, with the `still` objects and, unless `side` is 0, one that moves."""
    made = []
    for number in numbers:
        x = number % 20 * 15
        y = 120 + number // 20 * 15
        moving = [(x, y, x + side, y + side)] if side else []
        made.append(shot(0, [*still, *moving], noise, number))
    return made


def saved_crops(folder, numbers):
    """A split of like fruits with other spots, each cut out at its own size and boxed whole."""
    splits = []
    for number in numbers:
        image = Image.new('RGB', (200, 200), 'white')
        pen = ImageDraw.Draw(image)
        pen.ellipse((20, 20, 180, 180), (90, 60, 40))
        for x, y in np.random.default_rng(number).integers(50, 140, (4, 2)).tolist():
            pen.ellipse((x, y, x + 9, y + 9), (200, 190, 60))
        whole = [(0, 0, 200, 200)]
        splits.append(saved(folder, [(image, whole)], 1 + number / 50, names=[str(number)]))
    return reduce(followed_by, splits)


def relabelled(shots, change):
    return [(image, change(boxes)) for image, boxes in shots]


def saved(folder, shots, scale=1, quality=92, suffix='.jpg', names=None):
    """A split of these, with boxes rounded to whole pixels and in reverse order if resized."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    sizes = []
    labels = []
    for index, (image, boxes) in enumerate(shots):
        size = round(image.width * scale), round(image.height * scale)
        name = names[index] if names else f'{folder.name}_{index:05}'
        paths.append(str(folder / f'{name}{suffix}'))
        image.resize(size).save(paths[-1], quality=quality)
        sizes.append(size)
        scaled = np.round(np.multiply(boxes, scale)).tolist()
        labels.append(scaled if scale == 1 else scaled[::-1])
    return plain_split(paths, sizes, labels)
