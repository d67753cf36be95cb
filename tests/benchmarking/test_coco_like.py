import json

import coco_like
import numpy as np
from PIL import Image
from pycocotools.coco import COCO


def test_the_benchmarks_data_is_distinct_photographs_in_cocos_format(tmp_path):
    coarse = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((640, 480)).save(tmp_path / 'photo.jpg')
    coco_like.write_data(tmp_path / 'made', tmp_path, 30, 2)
    folder = tmp_path / 'made' / 'data' / 'coco'
    labels = COCO(folder / 'annotations' / 'instances_train2017.json')
    assert len(labels.cats) == 80 and 4 < len(labels.anns) / 30 < 11

    contents = set()
    for image in labels.imgs.values():
        pixels = np.asarray(Image.open(folder / 'train2017' / image['file_name']), dtype=float)
        assert pixels.shape == (image['height'], image['width'], 3)
        # Within its edges a patch is smooth. Rows that were joined out of order would not be.
        assert np.abs(np.diff(pixels[162:318, 162:318], axis=0)).mean(axis=(1, 2)).max() < 10
        contents.add(pixels.tobytes())
        for box in labels.imgToAnns[image['id']]:
            x, y, width, height = box['bbox']
            assert 0 <= x < x + width <= image['width'] and 0 <= y < y + height <= image['height']
    assert len(contents) == 30
    validation = json.loads((folder / 'annotations' / 'instances_val2017.json').read_text())
    assert not {image['id'] for image in validation['images']} & labels.imgs.keys()
