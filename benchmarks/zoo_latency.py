"""Exported files' time for one photograph, as ratios to another library's network in one run.

    python benchmarks/zoo_latency.py PEER.onnx IMAGES FILE.onnx [FILE.onnx ...]

The peer must take one float input of a fixed shape, and only its network is timed. Our files' times
also hold reading the image, resizing it and NMS.
"""

import argparse
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch

from retina_plugin import Detector
from retina_plugin.toolkit.export.trial import milliseconds
from retina_plugin.toolkit.predict.inputs import find_inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('peer')
    parser.add_argument('images', help='a folder or a glob')
    parser.add_argument('files', nargs='+')
    parser.add_argument('--count', type=int, default=6, help='images in a round')
    parser.add_argument('--rounds', type=int, default=2)
    args = parser.parse_args()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    peer = onnxruntime.InferenceSession(args.peer, options, providers=['CPUExecutionProvider'])
    (given,) = peer.get_inputs()
    feed = {given.name: np.random.default_rng(0).random(given.shape, np.float32)}
    runs = [SimpleNamespace(stream=lambda _: iter(peer.run(None, feed)))]
    runs += [Detector(file, device='cpu') for file in args.files]
    paths = [each.path for each in find_inputs([args.images])[: args.count]]
    medians = [np.median(each) for each in milliseconds(runs, paths, args.rounds)]
    print("| file | median | times the peer's |\n|---|---|---|")
    for name, median in zip([args.peer, *args.files], medians):
        print(f'| {name} | {median:.0f} ms | {median / medians[0]:.1f} |')


if __name__ == '__main__':
    main()
