"""Copies are known again, and pictures that are only alike are not."""

import numpy as np
import pytest
import tifffile
from helpers.scenes import scene
from PIL import Image
from scipy.fft import dctn

from retina_plugin.data.images import fingerprints
from retina_plugin.data.labels.records import plain_split
from retina_plugin.data.labels.seen import Seen
from retina_plugin.runtime.images import tiff


def saved(folder, images, suffix='.png', **options):
    folder.mkdir()
    for at, image in enumerate(images):
        image.save(folder / f'{at}{suffix}', **options)
    paths = [str(folder / f'{at}{suffix}') for at in range(len(images))]
    return plain_split(paths, [image.size for image in images])


def twins(ours, theirs):
    """The row of `theirs` that a model's record of it takes each of `ours` for, or -1."""
    return Seen.of([(theirs, np.arange(len(theirs)))]).trained(ours)


def test_a_sketch_stays_what_stored_models_hold(tmp_path):
    image = scene(0)[0]
    grey = np.asarray(image) @ [0.299, 0.587, 0.114]
    waves = dctn(grey.reshape(32, 3, 32, 4).mean(axis=(1, 3)), norm='ortho')[:5, :5].ravel() / 32
    expected = [waves[0] / 8, *waves[1:24]]
    np.testing.assert_allclose(
        saved(tmp_path / 'a', [image]).fingerprints['sketch'][0], expected, atol=0.02
    )


@pytest.mark.parametrize(
    ('size', 'suffix'),
    [((128, 96), '.jpg'), ((64, 48), '.webp'), ((501, 501), '.jpg'), ((90, 70), '.tif')],
)
def test_copies_are_found_among_other_pictures(tmp_path, size, suffix):
    images = [scene(number)[0] for number in range(30)]
    copies = saved(tmp_path / 'b', [image.resize(size) for image in images[10:]], suffix)
    assert twins(copies, saved(tmp_path / 'a', images[:20])).tolist() == [
        *range(10, 20),
        *[-1] * 10,
    ]


def test_a_photo_is_the_same_once_its_exif_turn_is_applied(tmp_path):
    image, exif = scene(0)[0], Image.Exif()
    exif[0x0112] = 6
    tagged = saved(tmp_path / 'a', [image.transpose(Image.ROTATE_90)], '.jpg', exif=exif)
    tagged = plain_split(tagged.images.path, [image.size])
    assert twins(tagged, saved(tmp_path / 'b', [scene(1)[0], image])).tolist() == [1]


@pytest.mark.parametrize('known', [range(20), range(0, 40, 10), range(0, 40, 2)])
def test_a_videos_other_frames_are_not_copies(tmp_path, known):
    frames = saved(tmp_path / 'a', [scene(0, shift)[0] for shift in range(40)])
    is_known = np.isin(range(40), known)
    assert (twins(frames.keep_images(~is_known), frames.keep_images(is_known)) == -1).all()


def test_blank_and_missing_pictures_are_copies_of_nothing(tmp_path):
    blank = saved(tmp_path / 'a', [Image.new('RGB', (40, 40), 'grey')])
    both = plain_split([*blank.images.path, str(tmp_path / 'none.jpg')], [(40, 40)] * 2)
    assert twins(both, both).tolist() == [-1, -1]


def test_a_huge_tiff_is_known_by_a_small_part_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, 'READ_WHOLE', 10**6)
    monkeypatch.setattr(fingerprints, '_PATCHES', 6)
    read, whole = [], tiff.Tiff.read
    monkeypatch.setattr(tiff.Tiff, 'read', lambda self, at: read.append(at) or whole(self, at))
    for name, number, how in (('a', 0, None), ('b', 0, 'zlib'), ('c', 1, None)):
        values = np.asarray(scene(number)[0].convert('L').resize((1600, 1200)), np.uint16) * 16
        tifffile.imwrite(tmp_path / f'{name}.tif', values, tile=(64, 64), compression=how)
    paths = [str(tmp_path / f'{name}.tif') for name in 'abc']
    known = plain_split(paths[:1], [(1600, 1200)])
    assert twins(plain_split(paths[1:], [(1600, 1200)] * 2), known).tolist() == [0, -1]
    assert sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in read) < 0.1 * 3 * 1600 * 1200
