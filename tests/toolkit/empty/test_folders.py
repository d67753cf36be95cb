import shutil
from pathlib import Path

import numpy as np
from helpers.empty import write_empty
from PIL import Image

from retina_plugin.data.labels.seen import NEW
from retina_plugin.toolkit.empty.folders import read_empty, split_empty, without_labelled


def contents(split):
    return {Path(path).read_bytes() for path in split.images.path}


def parted(folder, most=100, trained=None):
    empty, _ = read_empty([folder])
    trained = np.full(len(empty), NEW) if trained is None else trained
    return split_empty(empty, trained, np.ones(len(empty)), most)


def test_names_decide_neither_what_is_used_nor_what_is_held_out(tmp_path):
    first, second = write_empty(tmp_path / 'a', 30), tmp_path / 'b'
    second.mkdir()
    for index in range(30):
        shutil.copy(first / f'empty{index}.png', second / f'{index * 7 % 30}.png')
    assert len(parted(first)[1]) == 6
    assert contents(parted(first)[1]) == contents(parted(second)[1])
    (ours, said), (theirs, _) = (read_empty([each], 10) for each in (first, second))
    assert len(ours) == 10 and contents(ours) == contents(theirs)
    assert '10 of the 30' in said[0]


def test_a_small_folder_is_not_lost_in_a_large_one(tmp_path):
    folders = write_empty(tmp_path / 'large', 30), write_empty(tmp_path / 'small', 3, seed=1)
    used, _ = read_empty(folders, 8)
    assert (
        sorted(Path(path).parent.name for path in used.images.path) == ['large'] * 5 + ['small'] * 3
    )


def test_frames_of_one_scene_stay_on_one_side(tmp_path):
    for path in list(write_empty(tmp_path, 10).iterdir()):
        for frame in (1, 2):
            moved = np.array(Image.open(path))
            moved[: 2 * frame, :4] = 0
            Image.fromarray(moved).save(path.with_name(f'{path.stem}.{frame}.png'))
    trained, held = ({Path(p).name.split('.')[0] for p in s.images.path} for s in parted(tmp_path))
    assert (len(trained), len(held)) == (8, 2)


def test_the_held_out_are_bounded_and_a_model_keeps_its_sides(tmp_path):
    write_empty(tmp_path, 30)
    assert [len(each) for each in parted(tmp_path, most=4)] == [26, 4]
    _, held = parted(tmp_path, trained=np.r_[0, 0, np.ones(28)])
    assert [Path(path).name for path in held.images.path] == ['empty0.png', 'empty1.png']


def test_a_frame_is_empty_though_the_next_has_a_small_animal(tmp_path):
    folder = write_empty(tmp_path / 'empty', 2, size=(256, 256))
    (tmp_path / 'boxed').mkdir()
    pixels = np.array(Image.open(folder / 'empty0.png'))
    pixels[100:106, 100:106] = 0 if pixels[100, 100].mean() > 128 else 255
    Image.fromarray(pixels).save(tmp_path / 'boxed/animal.png')
    Image.open(folder / 'empty1.png').save(tmp_path / 'boxed/copy.jpg', quality=95)
    kept, said = without_labelled(read_empty([folder])[0], [read_empty([tmp_path / 'boxed'])[0]])
    assert [Path(path).name for path in kept.images.path] == ['empty0.png']
    assert 'copy.jpg' in said[0]
