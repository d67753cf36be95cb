"""Write a data set whose images are 3 x 3 mosaics of another's, to measure training by tiles.

python benchmarks/mosaics.py BCCD mosaics
retina train retinanet_r18_fpn_focal_small --data mosaics --tile 480 --epochs 6 --work-dir tiled
retina test tiled/model.pth --data mosaics --split test
"""

import argparse
from pathlib import Path

from PIL import Image
from tiles import mosaic

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.files import write_json

IMAGES = 9  # In a mosaic.


def write_split(data, split, out):
    dataset = RetinaDataset(data, split=split, test_mode=True)
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    images, boxes = [], []
    (out / split).mkdir(parents=True)
    for id, first in enumerate(range(0, len(infos), IMAGES)):
        pixels, _, instances = mosaic(infos[first : first + IMAGES])
        Image.fromarray(pixels).save(out / split / f'{id}.jpg', quality=95)
        images.append(dict(id=id, file_name=f'{id}.jpg'))
        for one in instances:
            x1, y1, x2, y2 = one['bbox'].tolist()
            box = dict(bbox=[x1, y1, x2 - x1, y2 - y1], ignore=one['ignore_flag'])
            boxes.append(dict(id=len(boxes), image_id=id, category_id=one['bbox_label'], **box))
    classes = [dict(id=id, name=name) for id, name in enumerate(dataset.metainfo['classes'])]
    write_json(out / f'{split}.json', dict(images=images, annotations=boxes, categories=classes))
    print(f'{split}: {len(images)} mosaics, {len(boxes):,} boxes')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data')
    parser.add_argument('out', type=Path, help='a folder that does not exist yet')
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f'{args.out} already exists')
    for split in load_data(args.data).given:
        write_split(args.data, split, args.out)


if __name__ == '__main__':
    main()
