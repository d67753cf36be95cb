"""Train on data in which a fifth of the labels are wrong, with hard targets and with soft ones.

    python benchmarks/wrong_labels.py DATA OUT --seeds 0 1

A made-up labeller gives each training box a score, which is the chance that its class is right.
The scores have a mean of 0.8, and about one in nine is under the loss's cutoff of 0.5. A wrong box
has another class, drawn evenly. The validation labels stay true.

The recipe is the small config's, with the paper's loss. Flags after OUT go to `retina benchmark`.
"""

import argparse
from pathlib import Path

import numpy as np
from partial_labels import as_coco

from retina_plugin.commands import cli
from retina_plugin.data.labels.loading import load_data
from retina_plugin.files import write_json

CONFIG = 'retinanet_r18_fpn_focal_small'
SCORE_SHAPE = (2.0, 0.5)  # Of the beta distribution that the scores are drawn from.


def write_data(source: str, out: Path) -> None:
    """Write `scored`, and `unscored` with the same wrong labels, as folders of COCO files."""
    data = load_data(source)
    train = as_coco(data.split('train'), data.classes)
    val = as_coco(data.split('val'), data.classes)
    boxes = train['annotations']
    rng = np.random.default_rng(0)
    scores = rng.beta(*SCORE_SHAPE, len(boxes))
    is_wrong = rng.random(len(boxes)) > scores
    class_shifts = is_wrong * rng.integers(1, len(data.classes), len(boxes))

    for box, shift in zip(boxes, class_shifts.tolist()):
        box['category_id'] = (box['category_id'] + shift) % len(data.classes)
    write_json(out / 'unscored' / 'train.json', train)
    write_json(out / 'unscored' / 'val.json', val)
    for box, score in zip(boxes, scores.tolist()):
        box['score'] = score
    write_json(out / 'scored' / 'train.json', train)
    write_json(out / 'scored' / 'val.json', val)
    print(f'{is_wrong.sum():,} of {len(boxes):,} training boxes have a wrong class.')


def write_sweep(out: Path) -> Path:
    """A config whose `sweep` has the table's rows."""
    sweep = {
        'hard targets': {'train_dataloader.dataset.data_root': str(out / 'unscored')},
        'the keras rule': {'model.bbox_head.loss_cls.quality': False},
        'our rule': {},
    }
    path = out / 'rows.py'
    path.write_text(f'sweep = {sweep!r}\n', encoding='utf-8')
    return path


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('data')
    parser.add_argument('out', type=Path, help='a folder for the data, the runs and the table')
    args, flags = parser.parse_known_args()
    out = args.out.resolve()
    write_data(args.data, out)
    command = ['benchmark', CONFIG, '--sweep', str(write_sweep(out)), '--train']
    command += ['--no-costs', '--data', str(out / 'scored'), '--work-dir', str(out / 'runs')]
    command += ['--cfg-options', 'train_cfg.val_interval=1000']  # Only the end is scored.
    return cli.main([*command, *flags])


if __name__ == '__main__':
    raise SystemExit(main())
