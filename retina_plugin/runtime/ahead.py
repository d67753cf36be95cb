"""Decoding and resizing the next images in other threads, while the network runs."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.predictor import Predictor
from retina_plugin.runtime.view import View

_Item = TypeVar('_Item')
_Loaded = TypeVar('_Loaded')
_MOST_WORKERS = 8  # Each holds a decoded photo.


def worker_count() -> int:
    return min(os.cpu_count() or 1, _MOST_WORKERS)


def prepared(predictor: Predictor, image: Raster) -> Raster | View:
    """What `Predictor.detect` takes for an image: resized already, if it is seen only whole."""
    if predictor.input.tile or predictor.input.views:
        return image
    return View(image, predictor.viewer.rule)


def read_ahead(
    predictor: Predictor, load: Callable[[_Item], _Loaded], items: Iterable[_Item]
) -> Generator[_Loaded, None, None]:
    """`map(load, items)`, which keeps the predictor's next batch ready.

    `items` is iterated in a thread of its own, so it may decode a video. An image that is to be
    cut into tiles may fill the memory by itself, so those are loaded only when they are asked for.
    """
    if predictor.input.tile:
        yield from map(load, items)
        return
    remaining = iter(items)
    feeder = ThreadPoolExecutor(1)
    workers = ThreadPoolExecutor(worker_count())

    def start_next() -> Future | None:
        return next((workers.submit(load, item) for item in remaining), None)

    try:
        depth = predictor.viewer.batch_size + worker_count()
        pending = deque(feeder.submit(start_next) for _ in range(depth))
        while loading := pending.popleft().result():
            pending.append(feeder.submit(start_next))
            yield loading.result()
    finally:
        feeder.shutdown(cancel_futures=True)
        workers.shutdown(cancel_futures=True)
