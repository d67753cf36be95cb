import pickle

import pytest
from helpers.datasets import (
    CLASSES,
    PIPELINE,
    TRAIN,
    VAL,
    ap_of,
    perfect_ap,
    write,
    write_coco,
    write_csv,
    write_voc,
)
from mmdet.registry import DATASETS
from mmengine import Config
from mmengine.registry import DefaultScope

from retina_plugin.data.labels import cleaning
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.engine.data_checks import preflight
from retina_plugin.errors import UserError


@pytest.fixture(autouse=True)
def mmdet_scope():
    with DefaultScope.overwrite_default_scope('mmdet'):
        yield


def stock_keys(root, split):
    return dict(
        data_root=str(root),
        ann_file=f'annotations/instances_{split}2017.json',
        data_prefix=dict(img=f'{split}2017/'),
        pipeline=PIPELINE,
        test_mode=split == 'val',
        backend_args=None,
    )


@pytest.mark.parametrize(
    ('classes', 'labels'),
    [(None, [0, 1]), (('dog', 'cat'), [1, 0]), (('DOG', 'Cat'), [1, 0]), (('dog',), [0])],
)
def test_the_configs_classes_are_matched_by_name(tmp_path, classes, labels, log):
    metainfo = classes and dict(classes=classes)
    dataset = RetinaDataset(**stock_keys(write_coco(tmp_path), 'train'), metainfo=metainfo)
    assert dataset[0]['data_samples'].gt_instances.labels.tolist() == labels
    assert dataset.metainfo['classes'] == (classes or ('cat', 'dog'))
    assert ("lack ['cat']" in log.text) == (classes == ('dog',))


def test_a_misspelt_class_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"\['dogs'\].*\['dog'\]"):
        RetinaDataset(write_coco(tmp_path), 'train', metainfo=dict(classes=['cat', 'dogs']))


def test_a_stock_configs_validation_file_follows_its_training_file(tmp_path):
    write_coco(tmp_path, {'train': TRAIN})
    write_coco(tmp_path, {'val': VAL}, classes=['dog', 'cat'])
    RetinaDataset(**stock_keys(tmp_path, 'train'))
    val = RetinaDataset(**stock_keys(tmp_path, 'val'))
    assert ap_of(val, VAL, CLASSES) == pytest.approx(1)
    assert val.metainfo['category_ids'] == [2, 1]


def test_background_images_stay_unless_the_config_filters_them(tmp_path, log):
    keys = stock_keys(write_coco(tmp_path), 'train')
    assert len(RetinaDataset(**keys)[2]['data_samples'].gt_instances) == 0
    assert len(RetinaDataset(**keys, filter_cfg=dict(filter_empty_gt=True, min_size=32))) == 2
    assert 'leaves out 1 images that have no boxes' in log.text


def crowd(root):
    return write_coco(root, edit=lambda content, split: content['annotations'][0].update(iscrowd=1))


def difficult(root):
    file = write_voc(root) / 'Annotations/d.xml'
    write(file, file.read_text().replace('<difficult>0', '<difficult>1', 1))
    return root


@pytest.mark.parametrize('writer', [crowd, difficult])
def test_crowd_and_difficult_boxes_are_ignored_in_training_and_scoring(tmp_path, writer):
    sample = RetinaDataset(writer(tmp_path), 'val', pipeline=PIPELINE)[0]['data_samples']
    assert sample.ignored_instances.bboxes.tensor.tolist() == [[20, 4, 60, 30]]
    assert sample.gt_instances.bboxes.tensor.tolist() == [[2, 32, 30, 62]]
    assert perfect_ap(tmp_path) == pytest.approx(1)
    assert perfect_ap(tmp_path, VAL | {'d': VAL['d'][1:]}) == pytest.approx(1)


def test_a_box_thinner_than_a_pixel_is_scored_but_not_trained_on(tmp_path):
    scene = {'a': [('cat', 10, 10, 10.5, 30), ('dog', 5, 5, 45, 45)]}
    write_csv(tmp_path, {'train': TRAIN, 'val': scene})
    for test_mode, labels in ((True, [0, 1]), (False, [1])):
        assert RetinaDataset(tmp_path, 'val', test_mode=test_mode).get_cat_ids(0) == labels


def test_truth_reaches_every_augmented_copy_in_original_pixels(tmp_path):
    sizes = [dict(type='Resize', scale=(side, side), keep_ratio=True) for side in (40, 160)]
    tta = dict(type='TestTimeAug', transforms=[sizes, [dict(type='PackDetInputs')]])
    dataset = RetinaDataset(write_coco(tmp_path), test_mode=True, pipeline=[PIPELINE[0], tta])
    box = dict(bbox=[5, 5, 45, 45], bbox_label=1, ignore_flag=0, iscrowd=0, area=1600, score=1)
    assert [sample.instances for sample in dataset[1]['data_samples']] == [[box], [box]]


def test_lazy_init_touches_no_file():
    dataset = DATASETS.build(dict(type='RetinaDataset', data_root='gone', lazy_init=True))
    with pytest.raises(UserError, match='no data at gone'):
        dataset.full_init()


def test_preflight_covers_a_large_file_in_a_stock_config(tmp_path, monkeypatch, log):
    monkeypatch.setattr(cleaning, 'OPEN_AT_ONCE', 0)
    write(write_coco(tmp_path) / 'train2017/b.jpg', '')
    keys = stock_keys(tmp_path, 'train')
    loader = dict(dataset=dict(keys, type='mmdet.RetinaDataset'))
    preflight(Config(dict(train_dataloader=loader)), ['train'])
    assert 'b.jpg is empty' in log.text
    assert len(RetinaDataset(**keys)) == 2


def test_subsets_and_pickles(tmp_path):
    dataset = RetinaDataset(write_coco(tmp_path), 'train', pipeline=PIPELINE, indices=[2, 1])
    subset = pickle.loads(pickle.dumps(dataset.get_subset([1])))
    assert [subset[0]['data_samples'].img_id, len(subset)] == [2, 1]


@pytest.mark.parametrize(
    ('keys', 'name'),
    [
        (dict(pipeline=[dict(type='LoadAnnotations', with_mask=True)]), 'with_mask'),
        (dict(proposal_file='a.pkl'), 'proposal_file'),
        (dict(filter_cfg=dict(bbox_min_size=3)), 'bbox_min_size'),
    ],
)
def test_options_it_cannot_honour_are_refused_by_name(keys, name):
    with pytest.raises(UserError, match=name):
        RetinaDataset('gone', lazy_init=True, **keys)


def test_data_without_scores_gets_none(tmp_path):
    sample = RetinaDataset(write_coco(tmp_path), pipeline=PIPELINE)[0]['data_samples']
    assert 'scores' not in sample.gt_instances
