"""Writes one small set of annotations in each format, with none of the readers' code."""

import json
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
import torch
from PIL import Image

from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.evaluation.metric import RetinaMetric

SIZE = (80, 64)
CLASSES = ['cat', 'dog']
TRAIN = {
    'a': [('cat', 4, 8, 36, 40), ('dog', 40.5, 10.25, 70, 50)],
    'b': [('dog', 10, 10, 50, 60)],
    'c': [],
}
VAL = {'d': [('dog', 20, 4, 60, 30), ('cat', 2, 32, 30, 62)], 'e': [('dog', 5, 5, 45, 45)]}
SPLITS = {'train': TRAIN, 'val': VAL}
PIPELINE = [
    dict(type='LoadImageFromFile'),
    dict(type='mmdet.LoadAnnotations'),
    dict(type='mmdet.PackDetInputs'),
]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def skip_unless_pillow_writes(suffix):
    if suffix not in Image.registered_extensions():
        pytest.skip(f'This build of Pillow has no {suffix}.')


def write_image(path, size=SIZE, **options):
    """Noise that depends on the file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(path.stem.encode()))
    Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path, **options)
    return path


def write_images(folder, scene, suffix='.jpg', size=SIZE):
    for stem in scene:
        write_image(folder / f'{stem}{suffix}', size)


def coco_dict(scene, classes=CLASSES, size=SIZE):
    categories = [{'id': id, 'name': name} for id, name in enumerate(classes, 1)]
    images, annotations = [], []
    for id, (stem, boxes) in enumerate(scene.items(), 1):
        images.append({'id': id, 'file_name': f'{stem}.jpg', 'width': size[0], 'height': size[1]})
        for name, x1, y1, x2, y2 in boxes:
            annotations.append(
                {
                    'id': len(annotations) + 1,
                    'image_id': id,
                    'category_id': classes.index(name) + 1,
                    'bbox': [x1, y1, x2 - x1, y2 - y1],
                    'area': (x2 - x1) * (y2 - y1),
                    'iscrowd': 0,
                }
            )
    return {'images': images, 'annotations': annotations, 'categories': categories}


def write_coco(root, splits=SPLITS, classes=CLASSES, size=SIZE, edit=None):
    """`edit(content, split)` may change each file before it is written."""
    for split, scene in splits.items():
        write_images(root / f'{split}2017', scene, size=size)
        content = coco_dict(scene, classes, size)
        if edit:
            edit(content, split)
        write(root / 'annotations' / f'instances_{split}2017.json', json.dumps(content))
    return root


def voc_xml(stem, boxes, size=SIZE):
    objects = ''.join(
        f'<object><name>{escape(name)}</name><difficult>0</difficult><bndbox><xmin>{x1}</xmin>'
        f'<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n'
        for name, x1, y1, x2, y2 in boxes
    )
    return (
        f'<annotation><filename>{stem}.jpg</filename>\n'
        f'<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>'
    )


def write_voc(root, splits=SPLITS):
    for split, scene in splits.items():
        write_images(root / 'JPEGImages', scene)
        write(root / 'ImageSets' / 'Main' / f'{split}.txt', '\n'.join(scene))
        for stem, boxes in scene.items():
            write(root / 'Annotations' / f'{stem}.xml', voc_xml(stem, boxes))
    return root


def csv_text(scene, folder=''):
    rows = [
        [f'{folder}{stem}.jpg', *box[1:], box[0]]
        for stem, boxes in scene.items()
        for box in boxes or [[''] * 5]
    ]
    return ''.join(','.join(map(str, row)) + '\n' for row in rows)


def write_csv(root, splits=SPLITS):
    for split, scene in splits.items():
        write_images(root / 'images', scene)
        write(root / f'{split}.csv', csv_text(scene, 'images/'))
    return root


def yolo_text(boxes, classes=CLASSES, size=SIZE):
    width, height = size
    return ''.join(
        f'{classes.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} '
        f'{(x2 - x1) / width} {(y2 - y1) / height}\n'
        for name, x1, y1, x2, y2 in boxes
    )


def write_yolo(root, splits=SPLITS, layout='{kind}/{split}'):
    lines = [f'names: {json.dumps(CLASSES)}']
    for split, scene in splits.items():
        images, labels = (layout.format(kind=kind, split=split) for kind in ('images', 'labels'))
        write_images(root / images, scene)
        lines.append(f'{split}: {images}')
        for stem, boxes in scene.items():
            if boxes:
                write(root / labels / f'{stem}.txt', yolo_text(boxes))
    write(root / 'data.yaml', '\n'.join(lines))
    return root


WRITERS = {'coco': write_coco, 'voc': write_voc, 'csv': write_csv, 'yolo': write_yolo}


def scene_of(data, name):
    """A loaded split in the form of `TRAIN`."""
    split = data.splits[name]
    scene = {Path(path).stem: [] for path in split.images.path}
    for image, label, xyxy in zip(split.boxes.image, split.boxes.label, split.boxes.xyxy):
        box = (data.classes[label], *xyxy.round(4).tolist())
        scene[Path(split.images.path[image]).stem].append(box)
    return scene


def scenes_of(data):
    return {name: scene_of(data, name) for name in data.given}


def found(findings, kind):
    """Every example of one kind of finding, as one text."""
    return '\n'.join(line for one in findings if one.kind == kind for line in one.examples)


def ap_of(dataset, scene, classes):
    """The AP of a model with `classes` that predicts exactly the boxes of `scene`."""
    metric = RetinaMetric()
    metric.dataset_meta = dataset.metainfo
    for index in range(len(dataset)):
        sample = dataset[index]['data_samples'].to_dict()
        boxes = scene[Path(sample['img_path']).stem]
        sample['pred_instances'] = {
            'bboxes': torch.tensor([box[1:] for box in boxes]).reshape(-1, 4),
            'labels': torch.tensor([classes.index(box[0]) for box in boxes]),
            'scores': torch.ones(len(boxes)),
        }
        metric.process(None, [sample])
    return metric.compute_metrics(metric.results)['bbox_mAP']


def perfect_ap(path, scene=VAL, split='val', classes=CLASSES, **options):
    dataset = RetinaDataset(
        path, split, metainfo={'classes': classes}, pipeline=PIPELINE, test_mode=True, **options
    )
    return ap_of(dataset, scene, classes)
