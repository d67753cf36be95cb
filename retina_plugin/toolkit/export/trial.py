"""Calibrating an INT8 file on a user's data, and comparing it there with the float file."""

import heapq
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.evaluator import Evaluator

from retina_plugin.config.input import dataset_for
from retina_plugin.data.labels.seen import Seen
from retina_plugin.data.samples.unseen import for_scoring
from retina_plugin.errors import UserError
from retina_plugin.evaluation.metric import RetinaMetric
from retina_plugin.progress import progress
from retina_plugin.runtime.onnx_network import OnnxNetwork
from retina_plugin.runtime.settings import Settings
from retina_plugin.toolkit.export.quantising import quantise
from retina_plugin.toolkit.export.result import Measured
from retina_plugin.toolkit.predict.detector import Detector
from retina_plugin.toolkit.predict.onnx_score import LOADING, build_dataset, score_dataset

CALIBRATION_IMAGES = 64
_TIMED_IMAGES = 10


class Trial:
    """The training and validation images of `data`, for a model with these `settings`.

    Raises:
        UserError: The data can't be read, lacks either split, or has other classes.
    """

    def __init__(self, data: Any, options: Mapping[str, Any], settings: Settings) -> None:
        config = dict(type='RetinaDataset', data_root=data, pipeline=LOADING, **options)
        both = [dataset_for(config | dict(split=one), settings.input) for one in ('train', 'val')]
        for_scoring(dict(datasets=both), Seen.of_text(settings.seen))
        self.train, self.val = (build_dataset(one, settings.classes) for one in both)

    def run(self, file: bytes) -> tuple[bytes, Measured, Measured]:
        """The INT8 graph, and how the float graph and that one did on the validation images."""
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, 'float.onnx'), Path(folder, 'int8.onnx')
            paths[0].write_bytes(file)
            small = self._calibrated(paths[0])
            paths[1].write_bytes(small)
            aps = [self._ap(path) for path in paths]
            detectors = [Detector(path, device='cpu') for path in paths]
        times = milliseconds(detectors, _some_paths(self.val, _TIMED_IMAGES))
        before, after = map(Measured, aps, map(statistics.median, times), (len(file), len(small)))
        return small, before, after

    def _calibrated(self, path: Path) -> bytes:
        detector = Detector(path, device='cpu')
        network = OnnxNetwork(path, 'cpu')
        rng = random.Random(0)
        # A tiled model has many inputs for each image, so choose again among those.
        inputs = map(detector.network_inputs, _some_paths(self.train, CALIBRATION_IMAGES))
        chosen = heapq.nsmallest(
            CALIBRATION_IMAGES, itertools.chain.from_iterable(inputs), key=lambda _: rng.random()
        )
        return quantise(path.read_bytes(), map(network.padded, progress('Calibrating', chosen)))

    def _ap(self, path: Path) -> float:
        detector = Detector(path, device='cpu', threshold='all')
        ap = score_dataset(detector, self.val, Evaluator(RetinaMetric()))['coco/bbox_mAP']
        if ap < 0:
            raise UserError("The validation images have no boxes of the model's classes to score.")
        return 100 * ap


def milliseconds(
    detectors: Sequence[Detector],
    paths: Sequence[str],
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> list[list[float]]:
    """Each detector's times from an image file to its boxes, one image at a time."""
    times: list[list[float]] = [[] for _ in detectors]
    # By rounds, not image by image: each runtime's idle threads spin, and would slow the next.
    for _, (detector, taken) in itertools.product(range(rounds), zip(detectors, times)):
        next(detector.stream(paths[:1]))  # To warm up.
        for path in paths:
            start = clock()
            next(detector.stream([path]))
            taken.append(1000 * (clock() - start))
    return times


def _some_paths(dataset: Any, count: int) -> list[str]:
    rows = random.Random(0).sample(range(len(dataset)), min(count, len(dataset)))
    return [dataset.get_data_info(row)['img_path'] for row in rows]
