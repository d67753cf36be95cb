"""Several data sets as one, from the files to the samples that the head is given."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import (
    PIPELINE,
    coco_dict,
    csv_text,
    found,
    scene_of,
    write,
    write_coco,
    write_csv,
    write_images,
    write_voc,
)
from mmdet.registry import DATASETS
from mmengine import ConfigDict
from torch import nn

from retina_plugin.config.classes import require_support, share_classes
from retina_plugin.data.labels import cleaning
from retina_plugin.data.labels.checks import preflight
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.errors import UserError

CAT, DOG, BIRD = ('cat', 4, 8, 36, 40), ('dog', 40, 10, 70, 50), ('bird', 5, 45, 25, 60)


def scene(prefix, boxes, count=2):
    return {f'{prefix}{i}': list(boxes) for i in range(count)}


def both(prefix, *boxes):
    return {'train': scene(prefix, boxes), 'val': scene(f'{prefix}v', boxes, 1)}


@pytest.fixture
def pets(tmp_path):
    """A COCO set that lists dogs but boxes only cats, and a VOC set of dogs."""
    return [write_coco(tmp_path / 'a', both('a', CAT)), write_voc(tmp_path / 'b', both('b', DOG))]


def unlabelled(dataset):
    """The names of each sample's unlabelled classes, by the stem of its image."""
    classes = dataset.metainfo['classes']
    samples = [dataset[index]['data_samples'] for index in range(len(dataset))]
    return {
        Path(one.img_path).stem: [classes[at] for at in one.get('unlabelled_classes', ())]
        for one in samples
    }


def one_file(root, name, content):
    write_images(root, content)
    return write(root / name, csv_text(content))


def test_a_class_that_is_listed_but_never_boxed_is_unlabelled(pets):
    train = RetinaDataset(pets, pipeline=PIPELINE)
    assert unlabelled(train) == {'a0': ['dog'], 'a1': ['dog'], 'b0': ['cat'], 'b1': ['cat']}
    val = RetinaDataset(pets, pipeline=PIPELINE, test_mode=True)
    assert unlabelled(val) == {'av0': ['dog'], 'bv0': ['cat']}
    assert scene_of(load_data(pets), 'val') == {'av0': [CAT], 'bv0': [DOG]}


def test_one_set_and_fully_labelled_sets_leave_nothing_unlabelled(pets):
    for keys in (dict(data_root=pets[:1]), dict(data_root=pets, fully_labelled=True)):
        assert not any(unlabelled(RetinaDataset(**keys, pipeline=PIPELINE)).values())


def test_a_class_counts_from_the_training_images_or_the_split_itself(tmp_path, pets):
    splits = {'train': scene('c', [CAT]), 'val': scene('cv', [DOG], 1)}
    paths = [write_csv(tmp_path / 'c', splits), pets[1]]
    assert unlabelled(RetinaDataset(paths, pipeline=PIPELINE))['c0'] == ['dog']
    assert unlabelled(RetinaDataset(paths, 'val', pipeline=PIPELINE))['cv0'] == []


def test_a_set_with_no_boxes_is_background_for_the_classes_it_lists(tmp_path, pets):
    empty = write_coco(tmp_path / 'e', {'train': scene('e', [])}, ['dog'])
    nameless = write_voc(tmp_path / 'nameless', {'train': scene('n', [])})
    by_image = unlabelled(RetinaDataset([*pets, empty, nameless], pipeline=PIPELINE))
    assert (by_image['e0'], by_image['n0']) == (['cat'], ['cat', 'dog'])
    assert 'nameless' in found(load_data([*pets, empty, nameless]).findings, 'idle_set')


def test_names_join_across_spellings_and_ids_stay_distinct(tmp_path, pets):
    other = write_coco(tmp_path / 'c', both('c', ('Cat', *CAT[1:]), BIRD), ['bird', 'Cat'])
    data = load_data([pets[0], other])
    assert data.classes == ['cat', 'dog', 'bird']
    assert scene_of(data, 'train')['c0'] == [CAT, BIRD]
    assert len(set(data.splits['train'].images.id)) == 4


def test_each_set_is_split_as_it_is_alone_whatever_is_left_out(tmp_path, pets):
    loose = one_file(tmp_path / 'c', 'c.csv', scene('c', [BIRD], 10) | scene('d', [CAT], 10))
    alone = set(scene_of(load_data(loose), 'val'))
    assert len(alone) == 4
    assert set(scene_of(load_data([pets[0], loose]), 'val')) == alone | {'av0'}
    assert set(scene_of(load_data(loose, leave_out='bird'), 'val')) == alone


def test_val_data_is_the_only_validation(tmp_path, pets):
    loose = one_file(tmp_path / 'c', 'c.csv', scene('c', [BIRD], 5))
    held = one_file(tmp_path / 'h', 'h.csv', scene('h', [BIRD, DOG], 1))
    data = load_data([*pets, loose], val_data=held)
    assert scene_of(data, 'val') == {'h0': [BIRD, DOG]}
    assert len(data.splits['train']) == 9


def test_the_same_files_in_two_sets_get_the_labels_of_both(tmp_path):
    cats = write_csv(tmp_path, {'train': scene('p', [CAT], 3), 'val': scene('q', [CAT], 1)})
    moved_cat = ('cat', 6, 8, 38, 40)
    rows = csv_text(scene('p', [DOG, moved_cat]) | scene('q', [DOG], 1), 'images/')
    dogs = write(tmp_path / 'more/train.csv', rows.replace('images/', '../images/')).parent
    write(dogs / 'val.csv', csv_text({'p2': [DOG]}, '../images/'))
    paths = [write(tmp_path / 'cats/train.csv', '').parent, dogs]
    for name in ('train.csv', 'val.csv'):
        write(paths[0] / name, (cats / name).read_text().replace('images/', '../images/'))
    data = load_data(paths)
    assert scene_of(data, 'train') == {'p0': [CAT, DOG], 'p1': [CAT, DOG]}
    assert scene_of(data, 'val') == {'q0': [CAT, DOG], 'p2': [CAT, DOG]}
    assert found(data.findings, 'overruled_box').count('(6, 8, 38, 40)') == 2
    assert not any(unlabelled(RetinaDataset(paths, pipeline=PIPELINE)).values())


def test_model_labelled_images_are_only_trained_on(tmp_path, pets):
    content = coco_dict(scene('u', [CAT, DOG], 10)) | {'info': {'model_labelled': True}}
    write_images(tmp_path / 'u', scene('u', [], 10))
    content['images'][0]['file_name'] = str(pets[0] / 'val2017/av0.jpg')
    content['images'][1]['file_name'] = str(pets[0] / 'train2017/a0.jpg')
    data = load_data([write(tmp_path / 'u/pseudo_labels.json', json.dumps(content)), pets[0]])
    assert scene_of(data, 'val') == {'av0': [CAT]}
    assert scene_of(data, 'train') == scene('a', [CAT]) | {
        f'u{i}': [CAT, DOG] for i in range(2, 10)
    }


def test_a_set_whose_images_are_lost_is_not_hidden_by_a_larger_one(tmp_path, pets, monkeypatch):
    monkeypatch.setattr(cleaning, 'OPEN_AT_ONCE', 0)
    large = write_coco(tmp_path / 'c', {'train': scene('c', [CAT], 9)})
    for image in pets[0].glob('train2017/*'):
        image.write_bytes(b'')
    with pytest.raises(UserError, match='2 of the 2 images'):
        preflight(load_data([large, pets[0]]), ['train'])


@pytest.mark.parametrize(
    ('options', 'names'),
    [
        (dict(rename=['cat=pet', 'dog = pet']), ['pet', 'pet', 'bird']),
        (dict(rename={'cat': 'dog', 'DOG': 'cat'}), ['dog', 'cat', 'bird']),
        (dict(rename='bird=Cat', leave_out='dog'), ['cat', None, 'cat']),
    ],
)
def test_classes_are_renamed_merged_and_left_out(tmp_path, options, names):
    root = write_coco(tmp_path, both('a', CAT, DOG, BIRD), ['cat', 'dog', 'bird'])
    data = load_data(root, **options)
    expected = [(name, *box[1:]) for name, box in zip(names, (CAT, DOG, BIRD)) if name]
    assert scene_of(data, 'val') == {'av0': expected}
    assert data.classes == list(dict.fromkeys(filter(None, names)))


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(rename='cat'), 'OLD=NEW'),
        (dict(rename='cow=pet'), r"'cow'.*\['cat', 'dog'\]"),
        (dict(leave_out='cat,dog'), 'Repeat the option'),
        (dict(rename='cat=pet', leave_out='cat'), 'two different'),
        (dict(leave_out=['cat', 'dog']), 'every class'),
    ],
)
def test_a_mistake_in_the_class_options_is_named(pets, options, message):
    with pytest.raises(UserError, match=message):
        load_data(pets, **options)


@pytest.mark.parametrize('kind', ['Mosaic', 'MixUp', 'CachedMosaic', 'CachedMixUp'])
def test_no_mixture_teaches_an_unlabelled_class_as_background(pets, kind):
    np.random.seed(0)
    random.seed(0)
    step = dict(type=kind, img_scale=(80, 64))
    config = dict(type='RetinaDataset', data_root=pets, pipeline=[*PIPELINE[:2], step, PIPELINE[2]])
    if 'Cached' not in kind:
        inner = config | dict(pipeline=PIPELINE[:2])
        config = dict(type='MultiImageMixDataset', dataset=inner, pipeline=[step, PIPELINE[2]])
    dataset, seen, most = DATASETS.build(config), set(), 0
    for index in range(32):
        sample = dataset[index % 4]['data_samples']
        labels = sample.gt_instances.labels.tolist()
        # A cat comes from the set that leaves out dogs, and a dog from the other.
        assert {1 - label for label in labels} <= set(sample.unlabelled_classes)
        seen.add(sample.unlabelled_classes)
        most = max(most, len(labels))
    assert most > 1
    assert ((0, 1) in seen) == ('Cached' not in kind)


@pytest.mark.parametrize(
    'wrapper',
    [dict(type='RepeatDataset', times=2), dict(type='ClassBalancedDataset', oversample_thr=1)],
)
def test_a_concat_dataset_is_joined_by_name_inside_any_wrapper(tmp_path, pets, wrapper):
    birds = write_coco(tmp_path / 'c', both('c', BIRD, CAT), ['bird', 'cat'])
    parts = [
        dict(type='RetinaDataset', data_root=root, pipeline=PIPELINE) for root in (pets[0], birds)
    ]
    train = ConfigDict(dataset=dict(**wrapper, dataset=dict(type='ConcatDataset', datasets=parts)))
    val = ConfigDict(dataset=dict(parts[1], test_mode=True))
    share_classes([train, None, val])
    dataset = DATASETS.build(train.dataset)
    assert unlabelled(dataset) == dict(
        a0=['dog', 'bird'], a1=['dog', 'bird'], c0=['dog'], c1=['dog']
    )
    assert DATASETS.build(val.dataset)[0]['data_samples'].gt_instances.labels.tolist() == [2, 0]
    with pytest.raises(UserError, match='Identity would learn.*--fully-labelled'):
        require_support(dataset, nn.Identity())
