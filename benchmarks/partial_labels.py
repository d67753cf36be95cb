"""Write data sets with fewer labels than a fully labelled one, to measure what is won back.

    python benchmarks/partial_labels.py DATA OUT --first-classes RBC

Each is a folder of COCO files that point to the images where they are:

    full/            the data as it is, for the same reader and order of classes as the others
    half_a/ half_b/  half of the training images each, with boxes of the first classes or the rest.
                     Both hold every held-out image: joined, they give the full validation split.
    halves_in_one/   the same training rows in one file
    missing_boxes/   half of the training boxes, drawn at random
    quarter/         a quarter of the training images
    unlabelled/      links to the other three quarters, to give to `retina predict`
    corrected/       the true labels of one of those quarters, to give as --corrections
"""

import argparse
from pathlib import Path

import numpy as np

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.labels.records import Kind, Split
from retina_plugin.files import write_json
from retina_plugin.runtime.boxes import to_xywh


def as_coco(split: Split, classes: list[str]) -> dict:
    images, boxes = split.images, split.boxes
    listed = enumerate(zip(images.path, images.size.tolist()))
    columns = (boxes.image, boxes.label, to_xywh(boxes.xyxy), boxes.kind)
    return dict(
        categories=[dict(id=label, name=name) for label, name in enumerate(classes)],
        images=[dict(id=id, file_name=path, width=w, height=h) for id, (path, (w, h)) in listed],
        annotations=[
            dict(
                id=id,
                image_id=image,
                category_id=label,
                bbox=bbox,
                iscrowd=int(kind == Kind.CROWD),
                ignore=int(kind == Kind.DIFFICULT),
            )
            for id, (image, label, bbox, kind) in enumerate(zip(*(one.tolist() for one in columns)))
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('data')
    parser.add_argument('out', type=Path, help='a folder that does not exist yet')
    parser.add_argument('--first-classes', nargs='+', required=True, metavar='CLASS')
    parser.add_argument('--seed', type=int, default=0)
    args = parser.parse_args()
    data, rng = load_data(args.data), np.random.default_rng(args.seed)
    if not set(args.first_classes) < set(data.classes):
        parser.error(f'--first-classes must be some, not all, of {data.classes}')
    if args.out.exists():
        parser.error(f'{args.out} already exists')
    train = data.split('train')
    held_out = {name: data.given.get(name) or data.splits.get(name) for name in ('val', 'test')}
    held_out = {name: split for name, split in held_out.items() if split}
    first = np.isin(data.classes, args.first_classes)

    def drawn(count: int, share: float) -> np.ndarray:
        return rng.permutation(count) < round(count * share)

    def only(classes: np.ndarray, **splits: Split) -> dict[str, Split]:
        return {name: one.keep_boxes(classes[one.boxes.label]) for name, one in splits.items()}

    in_a, in_quarter = drawn(len(train), 1 / 2), drawn(len(train), 1 / 4)
    rest = train.keep_images(~in_quarter)
    in_one = train.keep_boxes(in_a[train.boxes.image] == first[train.boxes.label])
    sets = dict(
        full=dict(train=train, **held_out),
        half_a=only(first, train=train.keep_images(in_a), **held_out),
        half_b=only(~first, train=train.keep_images(~in_a), **held_out),
        halves_in_one=dict(train=in_one, **held_out),
        missing_boxes=dict(
            train=train.keep_boxes(drawn(len(train.boxes.label), 1 / 2)), **held_out
        ),
        quarter=dict(train=train.keep_images(in_quarter), **held_out),
        corrected=dict(train=rest.keep_images(drawn(len(rest), 1 / 3))),
    )
    for folder, splits in sets.items():
        for name, split in splits.items():
            write_json(args.out / folder / f'{name}.json', as_coco(split, data.classes))
        kept = splits['train']
        print(f'{folder}: {len(kept):,} training images, {len(kept.boxes.label):,} boxes')
    (args.out / 'unlabelled').mkdir()
    for number, path in enumerate(map(Path, rest.images.path)):
        (args.out / 'unlabelled' / f'{number}_{path.name}').symlink_to(path)
    print(f'unlabelled: {len(rest):,} images')


if __name__ == '__main__':
    main()
