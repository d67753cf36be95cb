"""Time for one image, from an array to its detections, in PyTorch and in ONNX Runtime.

python benchmarks/latency.py MODEL IMAGES
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from retina_plugin.data.images import read_image
from retina_plugin.export import export_onnx
from retina_plugin.predict import Detector
from retina_plugin.predict.inputs import find_inputs

WARM_UP = 3


def milliseconds(detector, images):
    times = []
    for image in images[:WARM_UP] + images:
        start = time.perf_counter()
        next(detector.stream([image]))
        times.append(1000 * (time.perf_counter() - start))
    return times[-len(images) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('model')
    parser.add_argument('images', help='a folder or a glob')
    parser.add_argument('--count', type=int, default=30, help='images in a round')
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument('--device', default='cpu')
    args = parser.parse_args()

    images = [read_image(each.path) for each in find_inputs([args.images])[: args.count]]
    with tempfile.TemporaryDirectory() as folder:
        files = {'PyTorch': args.model, 'ONNX Runtime': Path(folder, 'model.onnx')}
        export_onnx(*files.values())
        detectors = {name: Detector(file, device=args.device) for name, file in files.items()}
    times = {name: [] for name in detectors}
    # By rounds, not image by image: each runtime's idle threads spin, and would slow the other.
    for _ in range(args.rounds):
        for name, detector in detectors.items():
            times[name] += milliseconds(detector, images)
    print(f'{len(images)} images x {args.rounds}, {args.device}, {torch.get_num_threads()} threads')
    print('| runtime | median | 10th to 90th percentile |\n|---|---|---|')
    for name, values in times.items():
        low, median, high = np.percentile(values, [10, 50, 90])
        print(f'| {name} | {median:.0f} ms | {low:.0f} to {high:.0f} ms |')


if __name__ == '__main__':
    main()
