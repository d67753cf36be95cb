import pytest
from helpers.datasets import (
    SPLITS,
    TRAIN,
    VAL,
    found,
    perfect_ap,
    scene_of,
    scenes_of,
    voc_xml,
    write,
    write_image,
    write_images,
    write_voc,
)

from retina_plugin.data.labels.checks import preflight
from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

PART = '<part><name>paw</name><bndbox><xmin>1</xmin><ymin>1</ymin></bndbox></part>'


def rewrite(root, old, new):
    for file in root.rglob('*.xml'):
        write(file, file.read_text().replace(old, new))
    return root


@pytest.mark.parametrize(
    ('old', 'new'),
    [
        ('0</x', '0.0</x'),
        ('40.5', '40,5'),
        ('<width>80', '<width>0'),
        ('<size><width>80</width><height>64</height></size>', ''),
        ('<difficult>0</difficult>', ''),
        ('<difficult>', PART + '<difficult>'),
        ('<filename>', '<filename>old_'),
        ('.jpg', ''),
        ('<name>', '<name>\n  '),
        ('<annotation>', '\ufeff<annotation xmlns="urn:voc">'),
    ],
)
def test_awkward_files_read_as_clean_ones(tmp_path, old, new):
    assert scenes_of(load_data(rewrite(write_voc(tmp_path), old, new))) == SPLITS
    assert perfect_ap(tmp_path) == pytest.approx(1)


@pytest.mark.parametrize('suffix', ['.png', '.JPG', '.jpeg'])
@pytest.mark.parametrize(
    ('labels', 'images'),
    [
        ('.', '.'),
        ('annotations', 'images'),
        ('xml', 'img'),
        ('Labels', 'JPEGImages'),
        ('.', 'imgs'),
    ],
)
def test_just_xml_files_and_images(tmp_path, labels, images, suffix):
    write_images(tmp_path / images, TRAIN, suffix)
    for stem, boxes in TRAIN.items():
        write(tmp_path / labels / f'{stem}.XML', voc_xml(stem, boxes))
    assert scenes_of(load_data(tmp_path)) == {'all': TRAIN}


@pytest.mark.parametrize('layout', ['{split}', '{split}/{kind}', '{kind}/{split}'])
def test_splits_by_folder(tmp_path, layout):
    for split, scene in SPLITS.items():
        write_images(tmp_path / layout.format(split=split, kind='images'), scene)
        for stem, boxes in scene.items():
            folder = tmp_path / layout.format(split=split, kind='annotations')
            write(folder / f'{stem}.xml', voc_xml(stem, boxes))
    assert scenes_of(load_data(tmp_path)) == SPLITS


def test_mirrored_subfolders(tmp_path):
    for stem, boxes in TRAIN.items():
        write_image(tmp_path / 'images' / f'site_{stem}' / f'{stem}.jpg')
        write(tmp_path / 'xml' / f'site_{stem}' / f'{stem}.xml', voc_xml(stem, boxes))
    assert scenes_of(load_data(tmp_path)) == {'all': TRAIN}


def test_trainval_and_class_lists_are_not_splits_or_leaks(tmp_path, log):
    root = write_voc(tmp_path / 'VOCdevkit' / 'VOC2007')
    write(root / 'ImageSets/Main/trainval.txt', '\r\n'.join([*TRAIN, *VAL]))
    write(root / 'ImageSets/Main/train_val.txt', 'a -1\nb 1')
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS
    preflight(data, ['train', 'val'])
    assert 'two splits' not in log.text


def test_trainval_alone_is_the_training_data(tmp_path):
    data = load_data(write_voc(tmp_path, {'trainval': TRAIN, 'test': VAL}))
    assert scene_of(data, 'train') | scene_of(data, 'val') == TRAIN
    assert scene_of(data, 'test') == VAL


def test_files_that_take_no_part_are_named(tmp_path):
    write_voc(tmp_path)
    write(tmp_path / 'ImageSets/Main/train.txt', 'a\nb\ngone')
    write_image(tmp_path / 'JPEGImages/extra.jpg')
    findings = load_data(tmp_path).findings
    assert 'train.txt, line 3: gone' in found(findings, 'missing_annotation')
    assert found(findings, 'unused_file').endswith('c.xml')
    assert found(findings, 'unlabelled_image') == str(tmp_path / 'JPEGImages/extra.jpg')


def test_a_name_typed_in_another_case_is_merged_and_named(tmp_path):
    write_voc(tmp_path, {'train': TRAIN | {'b': [('Dog', 10, 10, 50, 60)]}, 'val': VAL})
    data = load_data(tmp_path)
    assert scenes_of(data) == SPLITS
    assert found(data.findings, 'merged_class') == "'Dog' as 'dog'"


@pytest.mark.parametrize(
    ('old', 'new', 'message'),
    [
        ('<annotation>', '<!DOCTYPE a [<!ENTITY e "x">]><annotation>', 'entities'),
        ('</annotation>', '', 'not valid XML.*line 5'),
        ('<xmin>4<', '<xmin>four<', "object 1, <xmin>: 'four' is not a number"),
        ('<xmin>4<', '<xmin>1,234<', 'decimals or thousands'),
        ('<name>dog', '<name>', 'object 2 has no <name>'),
    ],
)
def test_errors_name_the_file_and_the_object(tmp_path, old, new, message):
    with pytest.raises(UserError, match=f'a.xml.*{message}'):
        load_data(rewrite(write_voc(tmp_path), old, new))
