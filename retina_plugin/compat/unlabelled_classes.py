"""Lets a sample's unlabelled classes through MMDetection's transforms.

The fault: `PackDetInputs` keeps only the keys that a config lists, and a mosaic or a mixup keeps
only its first image's. Either way, objects that nobody labelled would train as background.

A sample without the key passes through as it does in stock.
"""

import functools
from collections.abc import Callable
from typing import Any

from mmdet.datasets.transforms import CachedMixUp, CachedMosaic, MixUp, Mosaic, PackDetInputs

UNLABELLED = 'unlabelled_classes'


def wrap_transform(kind: Any, wrapper: Callable[..., Any]) -> None:
    """Have a transform's class call `wrapper(stock, self, results)`."""
    stock = kind.transform

    @functools.wraps(stock)
    def transform(self: Any, results: dict) -> Any:
        return wrapper(functools.partial(stock, self), self, results)

    kind.transform = transform


def _pack(stock: Callable[[dict], dict], step: PackDetInputs, results: dict) -> dict:
    packed = stock(results)
    if UNLABELLED in results:
        packed['data_samples'].set_metainfo({UNLABELLED: results[UNLABELLED]})
    return packed


def _mix_given(stock: Callable[[dict], Any], step: Mosaic | MixUp, results: dict) -> Any:
    """A class that one of the images leaves unlabelled is unlabelled in the mixture."""
    images = [results, *results.get('mix_results', ())]
    labels = {label for image in images for label in image.get(UNLABELLED, ())}
    if labels:
        results[UNLABELLED] = tuple(sorted(labels))
    return stock(results)


def _mix_cached(
    stock: Callable[[dict], Any], step: CachedMosaic | CachedMixUp, results: dict
) -> Any:
    """Only images that label the same classes are mixed, so that none loses its background."""
    caches = vars(step).setdefault('caches', {(): step.results_cache})
    step.results_cache = caches.setdefault(results.get(UNLABELLED, ()), [])
    return stock(results)


@functools.cache
def install() -> None:
    """Wrap the transforms that would lose the key."""
    wrap_transform(PackDetInputs, _pack)
    wrap_transform(Mosaic, _mix_given)
    wrap_transform(MixUp, _mix_given)
    wrap_transform(CachedMosaic, _mix_cached)
    wrap_transform(CachedMixUp, _mix_cached)
