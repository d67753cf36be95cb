"""Files and folders that could be taken for the ones that were meant."""

import shutil

import pytest
from helpers.datasets import TRAIN, csv_text, voc_xml, write, write_image, write_images, write_yolo

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import read_header
from retina_plugin.runtime.images.values import DamagedImage


def kinds(data):
    return {finding.kind for finding in data.findings}


def test_plain_images_win_over_annotated_copies(tmp_path):
    for folder in ('annotated_images', 'images'):
        write_images(tmp_path / folder, TRAIN)
    data = load_data(write(tmp_path / 'boxes.csv', csv_text(TRAIN)))
    assert list(data.given['all'].images.path) == [f'{tmp_path}/images/{s}.jpg' for s in 'abc']
    assert 'rival_images' in kinds(data)


def test_a_neighbours_images_are_named(tmp_path):
    write_images(tmp_path / 'dog_images', TRAIN)
    write(tmp_path / 'cats' / 'boxes.csv', csv_text(TRAIN))
    assert 'outside_images' in kinds(load_data(tmp_path / 'cats'))


def test_a_copied_yolo_file_that_points_at_the_original(tmp_path):
    old = write_yolo(tmp_path / 'old')
    write(old / 'data.yaml', f'path: {old}\n' + (old / 'data.yaml').read_text())
    assert 'rival_images' not in kinds(load_data(old))
    assert 'rival_images' in kinds(load_data(shutil.copytree(old, tmp_path / 'new')))


def test_voc_lists_reach_into_subfolders(tmp_path):
    for day, split in (('monday', 'train'), ('friday', 'val')):
        write_image(tmp_path / 'JPEGImages' / day / 'x.jpg')
        xml = voc_xml(f'{day}/x', TRAIN['a'])
        write(tmp_path / 'Annotations' / day / 'x.xml', xml)
        write(tmp_path / 'ImageSets' / 'Main' / f'{split}.txt', f'{day}/x')
    assert list(load_data(tmp_path).splits['val'].images.path) == [
        f'{tmp_path}/JPEGImages/friday/x.jpg'
    ]
    write(tmp_path / 'ImageSets' / 'Main' / 'val.txt', 'x')
    with pytest.raises(UserError, match='val.txt, line 1: x could be'):
        load_data(tmp_path)


def test_csv_class_ids_are_looked_up_and_a_tally_is_no_class_map(tmp_path):
    write_images(tmp_path, TRAIN)
    write(tmp_path / 'class_counts.csv', 'cat,1\ndog,1\n')
    write(tmp_path / 'classes.csv', 'cat,3\ndog,7\n')
    data = load_data(write(tmp_path / 'boxes.csv', 'a.jpg,1,1,20,20,7\nb.jpg,1,1,20,20,3\n'))
    assert [data.classes[label] for label in data.given['all'].boxes.label] == ['dog', 'cat']


def test_a_folder_called_dev_is_no_test_split_and_low_scores_are_named(tmp_path):
    write_images(tmp_path / 'dev', TRAIN)
    text = 'path,x1,y1,x2,y2,class,score\na.jpg,1,1,20,20,cat,0\nb.jpg,1,1,20,20,cat,1\n'
    data = load_data(write(tmp_path / 'dev' / 'boxes.csv', text))
    assert 'test' not in data.splits and 'unsure_box' in kinds(data)


@pytest.mark.parametrize(('name', 'filler'), [('a.jpg', b'\0'), ('a.tif', b'\xff')])
def test_garbled_pixels_are_found(name, filler, tmp_path):
    path = write_image(tmp_path / name, compression='tiff_adobe_deflate')
    content = path.read_bytes()
    end = len(content) if name == 'a.jpg' else 3000
    path.write_bytes(content[:1500] + filler * (end - 1500) + content[end:])
    with pytest.raises(DamagedImage, match=name):
        read_header(str(path))
