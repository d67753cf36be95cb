"""A sheet of training samples, as the network is given them."""

import random
from pathlib import Path

import numpy as np
from mmdet.registry import DATASETS
from mmdet.structures.bbox import get_box_tensor
from mmengine import Config, DefaultScope
from PIL import Image, ImageOps

from retina_plugin.compat.process_state import kept_state
from retina_plugin.files import atomic_write
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.toolkit.predict.painter import Painter

SUFFIXES = ('.jpg', '.jpeg', '.png')
_COLUMNS, _ROWS = 4, 3
_CELL, _GAP = 448, 8  # Pixels.


def write_sheet(cfg: Config, path: Path) -> Path:
    """Draw seeded samples of the config's training data with their boxes, and a key below."""
    pitch = _CELL + _GAP
    sheet = Image.new('RGB', (_COLUMNS * pitch - _GAP, _ROWS * pitch - _GAP), 'white')
    boxes, labels = [], []
    with DefaultScope.overwrite_default_scope('mmdet'), kept_state():
        random.seed(0)
        np.random.seed(0)
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
        classes = [*dataset.metainfo['classes'], 'ignore region']
        rows = np.resize(np.random.permutation(len(dataset)), _COLUMNS * _ROWS)
        for cell, row in enumerate(rows.tolist()):
            item = dataset[row]
            pixels = item['inputs'].permute(1, 2, 0).numpy()[..., ::-1].clip(0, 255)
            picture = Image.fromarray(pixels.astype(np.uint8)).convert('RGB')
            fitted = ImageOps.contain(picture, (_CELL, _CELL))
            corner = (cell % _COLUMNS * pitch, cell // _COLUMNS * pitch)
            sheet.paste(fitted, corner)
            objects = item['data_samples'].gt_instances
            regions = item['data_samples'].ignored_instances
            for some in (objects, regions):
                xyxy = get_box_tensor(some.bboxes).numpy().clip(0, picture.size * 2)
                boxes.append(xyxy * fitted.width / picture.width + corner * 2)
            labels += [*objects.labels.tolist(), *[len(classes) - 1] * len(regions)]
    found = Boxes(np.concatenate(boxes), np.ones(len(labels)), np.array(labels, int))
    drawn = Painter(classes, hide_labels=True).draw(sheet, found, sheet.size)
    with atomic_write(path) as file:
        drawn.save(file, 'PNG' if path.suffix.lower() == '.png' else 'JPEG', quality=90)
    return path
