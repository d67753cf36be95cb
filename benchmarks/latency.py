"""Time for one photograph, from its file to its boxes, in PyTorch and in ONNX Runtime.

python benchmarks/latency.py MODEL IMAGES [--int8 DATA]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from retina_plugin import Detector, export
from retina_plugin.toolkit.export.trial import milliseconds
from retina_plugin.toolkit.predict.inputs import find_inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('model')
    parser.add_argument('images', help='a folder or a glob')
    parser.add_argument('--int8', metavar='DATA', help='also time a file calibrated on this data')
    parser.add_argument('--count', type=int, default=30, help='images in a round')
    parser.add_argument('--rounds', type=int, default=3)
    parser.add_argument('--device', default='cpu')
    parser.add_argument('--cpu-time', action='store_true', help='for one thread on a busy machine')
    args = parser.parse_args()

    paths = [each.path for each in find_inputs([args.images])[: args.count]]
    with tempfile.TemporaryDirectory() as folder:
        files = {'PyTorch': args.model}
        files['ONNX Runtime'] = export(args.model, Path(folder, 'float.onnx'))
        if args.int8:
            int8 = export(args.model, Path(folder, 'int8.onnx'), int8=True, data=args.int8)
            files['ONNX Runtime, INT8'] = int8
            print(int8)
        detectors = [Detector(file, device=args.device) for file in files.values()]
    clock = time.process_time if args.cpu_time else time.perf_counter
    times = dict(zip(files, milliseconds(detectors, paths, args.rounds, clock)))
    print(f'{len(paths)} images x {args.rounds}, {args.device}, {torch.get_num_threads()} threads')
    print('| runtime | median | 10th to 90th percentile | speed |\n|---|---|---|---|')
    for name, values in times.items():
        low, median, high = np.percentile(values, [10, 50, 90])
        speed = np.median(times['ONNX Runtime']) / median
        print(f'| {name} | {median:.0f} ms | {low:.0f} to {high:.0f} ms | {speed:.2f}x |')


if __name__ == '__main__':
    main()
