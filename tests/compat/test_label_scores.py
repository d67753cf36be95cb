import random
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import PIPELINE, write_coco
from mmdet.datasets import transforms
from mmdet.registry import DATASETS

# Every box has a class of its own, so a label says which score must arrive with it.
SCORES = np.linspace(0, 1, 24, dtype=np.float32)
SIZE = dict(img_scale=(80, 64))
COLOUR = dict(mean=[0, 0, 0], std=[1, 1, 1], to_rgb=True)
# These remove or add boxes.
STEPS = [
    dict(type='RandomCrop', crop_size=(30, 30)),
    dict(type='MinIoURandomCrop', min_ious=(0.01,)),
    dict(type='RandomShift', prob=1.0, max_shift_px=30),
    dict(type='RandomAffine', max_translate_ratio=0.5),
    dict(type='RandomErasing', n_patches=3, ratio=0.4),
    dict(type='FilterAnnotations', min_gt_bbox_wh=(12, 12)),
    dict(type='RandomChoice', transforms=[[dict(type='RandomCrop', crop_size=(30, 30))]]),
    dict(type='CachedMosaic', max_cached_images=5, **SIZE),
    dict(type='CachedMixUp', max_cached_images=2, **SIZE),
    dict(type='Mosaic', **SIZE),
    dict(type='MixUp', **SIZE),
    dict(type='CopyPaste', paste_by_box=True, mask_occluded_thr=-1),
    dict(type='RandomCenterCropPad', crop_size=(40, 40), border=16, test_pad_mode=None, **COLOUR),
]
# These only move them.
MOVES = [
    dict(type='Resize', scale=(40, 32)),
    dict(type='FixScaleResize', scale=(40, 32), keep_ratio=True),
    dict(type='FixShapeResize', width=40, height=40),
    dict(type='ResizeShortestEdge', scale=32),
    dict(type='RandomFlip', prob=1.0),
    dict(type='Pad', size=(96, 96)),
    dict(type='Expand', prob=1.0),
    *(dict(type=name) for name in ('AutoAugment', 'RandAugment', 'Rotate', 'ShearX', 'ShearY')),
    *(dict(type=name) for name in ('TranslateX', 'TranslateY')),
]
NOT_TRIED = {
    'Albu',  # It needs another library.
    'GeomTransform',  # A base class.
    *('LoadAnnotations', 'PackDetInputs'),  # They are in every pipeline here.
    *('LoadEmptyAnnotations', 'LoadPanopticAnnotations', 'ProposalBroadcaster'),  # Other tasks.
    *('LoadTrackAnnotations', 'PackTrackInputs'),
    *('GTBoxSubOne_GLIP', 'RandomFlip_GLIP', 'RandomSamplingNegPos'),
}


@pytest.fixture(scope='module')
def scored(tmp_path_factory):
    def edit(content, split):
        for one, score in zip(content['annotations'], SCORES):
            one.update(score=float(score), iscrowd=int(one['id'] % 7 == 0))

    corners = [(x, y) for x in (2, 28, 54) for y in (4, 36)] * 4
    boxes = [(f'c{i}', x, y, x + 10 + i % 6 * 2, y + 20) for i, (x, y) in enumerate(corners)]
    scene = {stem: boxes[6 * i : 6 * i + 6] for i, stem in enumerate('abcd')}
    root = tmp_path_factory.mktemp('scored')
    return write_coco(root, {'train': scene}, [box[0] for box in boxes], edit=edit)


@pytest.mark.parametrize('step', STEPS + MOVES, ids=lambda step: step['type'])
def test_a_score_follows_its_box(scored, step):
    np.random.seed(0)
    random.seed(0)
    load = [dict(PIPELINE[0], to_float32=step['type'] == 'RandomCenterCropPad'), PIPELINE[1]]
    inner = dict(type='RetinaDataset', data_root=scored / 'annotations/instances_train2017.json')
    inner |= dict(split='all', pipeline=load)
    if step['type'] in ('Mosaic', 'MixUp', 'CopyPaste'):
        config = dict(type='MultiImageMixDataset', dataset=inner, pipeline=[step, PIPELINE[2]])
    else:
        config = inner | dict(pipeline=[*load, step, PIPELINE[2]])
    dataset, counts = DATASETS.build(config), set()
    for index in range(12):
        sample = dataset[index % 4]['data_samples']
        for instances in (sample.gt_instances, sample.ignored_instances):
            np.testing.assert_array_equal(instances.scores, SCORES[instances.labels.numpy()])
        counts.add(len(sample.gt_instances) + len(sample.ignored_instances))
    assert counts - ({0, 6} if step in STEPS else {0}), 'The step left nothing to test.'


def test_every_stock_transform_that_touches_boxes_is_accounted_for():
    files = Path(transforms.__file__).parent.glob('*.py')
    classes = [text for file in files for text in file.read_text('utf-8').split('\nclass ')[1:]]
    touching = {text.partition('(')[0] for text in classes if 'gt_bboxes' in text}
    assert len(touching) > 25
    assert touching <= {step['type'] for step in STEPS + MOVES} | NOT_TRIED
