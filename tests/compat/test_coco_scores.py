"""A box's score is used or refused, whatever the data set and the head."""

import pickle

import pytest
from helpers.datasets import PIPELINE, write_coco
from helpers.heads import STOCK, make_head
from mmdet.registry import DATASETS

from retina_plugin.config.classes import require_support
from retina_plugin.errors import UserError

BOXES = [('cat', 2, 2, 30, 30), ('dog', 9, 9, 9, 20), ('dog', 30, 20, 60, 50)]  # One has no area.
SCENES = {'a': BOXES, 'b': BOXES[:1]}


def dataset_of(kind, folder, scores, **settings):
    def edit(content, split):
        for annotation, score in zip(content['annotations'], scores):
            annotation['score'] = score

    make_head()  # As in a runner, the model comes first.
    root = write_coco(folder, {'train': SCENES}, ['cat', 'dog'], edit=edit)
    files = dict(ann_file='annotations/instances_train2017.json', data_prefix=dict(img='train2017'))
    return DATASETS.build(
        dict(
            type=kind,
            data_root=str(root),
            metainfo=dict(classes=('cat', 'dog')),
            pipeline=PIPELINE,
            **files,
            **settings,
        )
    )


def test_coco_dataset_gives_each_box_its_score(tmp_path):
    dataset = pickle.loads(pickle.dumps(dataset_of('CocoDataset', tmp_path, [0.25, 0.5, 0.75])))
    for _ in range(2):
        first, second = (dataset[index]['data_samples'].gt_instances for index in (0, 1))
        assert (first.labels.tolist(), first.scores.tolist()) == ([0, 1], [0.25, 0.75])
        assert (second.labels.tolist(), second.scores.tolist()) == ([0], [1.0])
    assert dataset.get_cat_ids(0) == [0, 1]


@pytest.mark.parametrize(('scores', 'test_mode'), [([], False), ([1, None], False), ([0.5], True)])
def test_other_data_is_read_as_in_stock(tmp_path, scores, test_mode):
    dataset = dataset_of('CocoDataset', tmp_path, scores, test_mode=test_mode)
    assert len(dataset.pipeline.transforms) == len(PIPELINE)
    assert 'scores' not in dataset[0]['data_samples'].gt_instances
    require_support(dataset, make_head(STOCK))


@pytest.mark.parametrize('score', [87, -0.1, 'high'])
def test_a_score_out_of_range_is_refused(tmp_path, score):
    with pytest.raises(UserError, match=f'instances_train2017.json.*{score}'):
        dataset_of('CocoDataset', tmp_path, [score])


@pytest.mark.parametrize('kind', ['CocoDataset', 'RetinaDataset'])
def test_only_a_head_that_learns_scores_may_train_on_them(tmp_path, kind, log):
    inner = dataset_of(kind, tmp_path, [0.25])
    dataset = DATASETS.build(dict(type='RepeatDataset', dataset=inner, times=2))
    with pytest.raises(UserError, match='as low as 0.25, and RetinaHead would train on them as'):
        require_support(dataset, make_head(STOCK))
    require_support(dataset, make_head())
    assert 'as background' not in log.text
    require_support(dataset, make_head(loss_cls=dict(type='CutoffFocalLoss', quality=False)))
    assert 'as background' in log.text
