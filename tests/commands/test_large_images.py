"""Tiles, bands and deep values, from training to an exported file."""

import numpy as np
import pytest
import tifffile
from helpers.datasets import csv_text, found, write, write_image
from helpers.deploy import assert_same
from helpers.engine import average_precisions, read

import retina_plugin as rp
from retina_plugin.commands.cli import main

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
BOXES = [('tree', x, y, x + 36, y + 36) for x in range(10, 280, 55) for y in (10, 70)]


@pytest.fixture(scope='module')
def survey(tmp_path_factory):
    """One image of five 11-bit bands."""
    folder = tmp_path_factory.mktemp('survey')
    values = np.random.default_rng(0).integers(100, 400, (120, 300, 5), np.uint16)
    for _, x1, y1, x2, y2 in BOXES:
        values[y1:y2, x1:x2, 3] = 2000
    tifffile.imwrite(folder / 'a.tif', values, photometric='minisblack', planarconfig='contig')
    write(folder / 'boxes.csv', csv_text({'a': BOXES}).replace('.jpg', '.tif'))
    return folder


@pytest.fixture(scope='module')
def tiled(project, survey, tmp_path_factory):
    where = dict(data=survey, work_dir=tmp_path_factory.mktemp('tiled'))
    return rp.train(project.config, **where, tile=64, bands='4,2,1')


def test_five_bands_are_asked_about(project, survey, tmp_path):
    assert '--bands 3,2,1' in found(rp.check(survey, tile=64).findings, 'cannot_train')
    assert rp.check(survey, tile=64, bands=[4, 2, 1], sheet=tmp_path / 'sheet.jpg').can_train
    with pytest.raises(rp.UserError, match='has 5 bands'):
        rp.train(project.config, data=survey, work_dir=tmp_path, tile=64)


def test_the_files_remember_how_to_read_images(tiled, survey, tmp_path):
    values = tifffile.imread(survey / 'a.tif')[..., [3, 1, 0]]
    exported = rp.export(tiled.model, tmp_path / 'model.onnx').path
    detectors = [rp.Detector(file, threshold='all') for file in (tiled.model, exported)]
    for detector in detectors:
        assert (detector.input.tile, detector.input.bands) == (64, (4, 2, 1))
        assert detector.input.scaling == pytest.approx(np.percentile(values, [0.1, 99.9]), abs=2)
    assert_same(*(detector(survey / 'a.tif') for detector in detectors))
    assert read(tiled.model)['format_version'] == 4
    assert 'scaled from 100 (black) to 2000' in next(tiled.work_dir.glob('*/*.log')).read_text()


def test_scoring_needs_no_flag_and_keeps_to_the_held_out_area(tiled, survey, tmp_path):
    exported = rp.export(tiled.model, tmp_path / 'model.onnx').path
    for file in (tiled.model, exported):
        scored = rp.evaluate(file, data=survey, work_dir=tmp_path / file.suffix[1:])
        assert average_precisions(scored.metrics) == pytest.approx(
            average_precisions(tiled.metrics), abs=0.002
        )
        (result,) = scored.details.results
        assert scored.split == 'val' and result.truth.boxes[:, 0].tolist() == [230, 230]
        assert result.boxes[:, 0].min() >= 220
    rest = rp.evaluate(tiled.model, data=survey, split='train', work_dir=tmp_path / 'train')
    (result,) = rest.details.results
    assert len(result.truth.boxes) == len(BOXES) - 2 and len(result.boxes) > 30  # A tile's cap.


def test_resuming_with_another_tile_is_refused(project, tiled, survey):
    where = dict(data=survey, work_dir=tiled.work_dir, bands='4,2,1')
    with pytest.raises(rp.UserError, match='Then: Images are read by tiles of 64 px'):
        rp.train(project.config, **where, tile=96, resume=True)


def test_a_thin_strip_trains_and_predicts(project, tmp_path):
    scene = dict.fromkeys('abc', [('tree', 10, 1, 500, 7)])
    for stem in scene:
        write_image(tmp_path / f'data/{stem}.jpg', (8000, 8))
    write(tmp_path / 'data/boxes.csv', csv_text(scene))
    where = dict(data=tmp_path / 'data', work_dir=tmp_path / 'run')
    run = rp.train(project.config, **where, image_size=64, epochs=1)
    boxes = rp.Detector(run.model, threshold='all')(tmp_path / 'data/a.jpg').boxes
    assert len(boxes) and (boxes <= [8000, 8, 8000, 8.01]).all()


def test_every_use_of_the_model_reads_images_its_way(project, tiled, survey, tmp_path):
    reading = rp.Detector(tiled.model).input
    assert rp.Detector(tiled.model, config=project.config).input == reading
    tuned = rp.train(data=survey, load_from=tiled.model, work_dir=tmp_path / 'tuned', epochs=1)
    assert rp.Detector(tuned.model).input == reading
    small = rp.export(tiled.model, tmp_path / 'm.onnx', int8=True, data=survey, shape=(32, 32))
    assert 'works on images of 64 x 64, so this shape shrinks' in small.warnings[0]
    assert main(['analyze', str(tiled.model), '--data', str(survey), '--out', str(tmp_path)]) == 0
    page = rp.check(survey, tile=64, bands='4,2,1', report=tmp_path / 'report').report.read_text()
    assert 'image/jpeg' in page and 'last fifth' in page and 'are held out' not in page


def test_joined_sets_of_one_image_are_each_split_by_area(project, tmp_path):
    for name in 'ab':
        write_image(tmp_path / f'{name}/{name}.jpg', (300, 120))
        write(tmp_path / f'{name}/boxes.csv', csv_text({name: BOXES}))
    data = dict(data=[tmp_path / 'a', tmp_path / 'b'], rename=['tree=oak'])
    run = rp.train(project.config, **data, work_dir=tmp_path / 'run', tile=128, epochs=1)
    scored = rp.evaluate(run.model, **data, work_dir=tmp_path / 'scores')
    assert [one.truth.boxes[:, 0].tolist() for one in scored.details.results] == [[230, 230]] * 2
