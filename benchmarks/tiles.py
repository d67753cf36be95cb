"""AP on mosaics of a split's images, with and without tiles.

python benchmarks/tiles.py MODEL DATA --tile 480
"""

import argparse
import math
from collections import defaultdict

import numpy as np
import torch
from torchvision.ops import batched_nms

from retina_plugin import Detections, Detector
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.evaluation.records import result_of
from retina_plugin.evaluation.scoring import score
from retina_plugin.runtime.images.raster import open_raster
from retina_plugin.runtime.merging import merge
from retina_plugin.runtime.tiles import tile_windows


def mosaic(infos):
    """The images in a grid, each one's window in it, and their boxes."""
    width, height = (max(info[side] for info in infos) for side in ('width', 'height'))
    columns = math.ceil(math.sqrt(len(infos)))
    canvas = np.zeros((math.ceil(len(infos) / columns) * height, columns * width, 3), np.uint8)
    windows, instances = [], []
    for place, info in enumerate(infos):
        x, y = place % columns * width, place // columns * height
        windows.append((x, y, x + info['width'], y + info['height']))
        canvas[y : y + info['height'], x : x + info['width']] = open_raster(info['img_path'])
        instances += [dict(one, bbox=np.add(one['bbox'], [x, y] * 2)) for one in info['instances']]
    return canvas, np.array(windows), instances


def in_windows(detector, image, windows):
    return list(detector.stream(image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows))


def pooled(parts, windows):
    boxes = [part.boxes + np.float32(window[[0, 1, 0, 1]]) for part, window in zip(parts, windows)]
    scores, labels = [part.scores for part in parts], [part.labels for part in parts]
    return Detections(*map(np.concatenate, (boxes, scores, labels)))


def plain_nms(found):
    arrays = map(torch.from_numpy, (found.boxes, found.scores, found.labels))
    return found.select(batched_nms(*arrays, 0.5).numpy())


def figures(found, labelled, num_classes):
    """AP and AP50, from each mosaic's detections and instances."""
    results = []
    for each, instances in zip(found, labelled):
        predicted = dict(bboxes=each.boxes, scores=each.scores, labels=each.labels)
        results.append(result_of(dict(instances=instances, pred_instances=predicted)))
    summary = score(results, num_classes).summary
    return f'{summary["mAP"]:.3f} | {summary["mAP_50"]:.3f}'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('model')
    parser.add_argument('data')
    parser.add_argument('--split', default='test')
    parser.add_argument('--tile', type=int, required=True)
    parser.add_argument('--grid', type=int, default=3, help='images along the side of a mosaic')
    args = parser.parse_args()

    detector = Detector(args.model, threshold='all')
    metainfo = dict(classes=detector.classes)
    dataset = RetinaDataset(args.data, split=args.split, metainfo=metainfo, test_mode=True)
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    rows, labelled = defaultdict(list), []
    for first in range(0, len(infos), args.grid**2):
        image, originals, instances = mosaic(infos[first : first + args.grid**2])
        windows = tile_windows(image.shape[1], image.shape[0], args.tile)
        tiles, alone = (in_windows(detector, image, each) for each in (windows, originals))
        labelled.append(instances)
        rows['each mosaic, whole'] += detector.stream([image])
        rows['tiles, joined by plain NMS'].append(plain_nms(pooled(tiles, windows)))
        rows[f'`--tile {args.tile}`'].append(merge(tiles, windows))
        rows['the original images, one by one'].append(pooled(alone, originals))
    print(f'{len(infos)} images in {len(labelled)} mosaics, {sum(map(len, labelled))} boxes')
    print('| input | AP | AP50 |\n|---|---|---|')
    for name, found in rows.items():
        print(f'| {name} | {figures(found, labelled, len(detector.classes))} |', flush=True)


if __name__ == '__main__':
    main()
