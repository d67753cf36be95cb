"""Files in format 2 open whole. They are spelt out here, so today's writers have no say in them.

That release kept a tile, bands and a scaling in the test pipeline's loader, and `--image-size` as
`image_size_flag`. It gave a file with only the latter the number 1.
"""

import copy

import numpy as np
import onnx
import pytest
import tifffile
import torch
from helpers import format_1
from helpers.datasets import csv_text, write
from helpers.deploy import assert_same, picture
from helpers.engine import CLASSES, Mishap, Project, average_precisions, read

import retina_plugin as rp

LOAD, RESIZE, *REST = format_1.PIPELINE
MODEL = copy.deepcopy(format_1.MODEL)
MODEL['train_cfg']['assigner']['ignore_iof_thr'] = 0.5
LOADER = dict(type='LoadOrientedImage', tile=64, bands=(4, 2, 1), scaling=(100.0, 610.0))
TILED = dict(format_version=2, config=dict(model=MODEL, test_pipeline=[LOADER, *REST]))
LARGER = [LOAD, dict(RESIZE, scale=(96, 96)), *REST]
SIZED = dict(config=dict(model=format_1.MODEL, test_pipeline=LARGER, image_size_flag=96))
METADATA = format_1.METADATA | dict(
    retina_format='2',
    resize='null',
    reading='{"tile": 64, "bands": [4, 2, 1], "scaling": [100.0, 610.0]}',
)
pytestmark = pytest.mark.filterwarnings('ignore:The cap of')


def plain_picture(seed, width=160):
    """Enough of it is black, and enough white, for those to be the scaling's percentiles."""
    pixels = picture(seed, width, 64)
    pixels[0], pixels[-1] = 0, 255
    return pixels


def save_deep(path, pixels):
    """Five 16-bit bands, which the stored bands and scaling turn back into `pixels`."""
    values = np.full((*pixels.shape[:2], 5), 9000, np.uint16)
    values[..., [3, 1, 0]] = 100 + 2 * pixels.astype(np.uint16)
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric='minisblack', planarconfig='contig')
    return path


def saved(path, content):
    torch.save(content, path)
    return path


@pytest.fixture
def survey(tmp_path):
    """Two windows on each of four training images, so an epoch has the checkpoint's four steps."""
    boxes = [(name, 4 + 30 * at, 8, 32 + 30 * at, 44) for at, name in enumerate(CLASSES)]
    for split, stems in dict(train='abcd', val='e').items():
        for seed, stem in enumerate(stems):
            save_deep(tmp_path / f'survey/{stem}.tif', plain_picture(seed, 100))
        text = csv_text(dict.fromkeys(stems, boxes)).replace('.jpg', '.tif')
        write(tmp_path / f'survey/{split}.csv', text)
    return tmp_path / 'survey'


@pytest.mark.parametrize('content', [format_1.model_file, format_1.checkpoint])
def test_it_predicts_by_its_tiles_bands_and_scaling(content, tmp_path):
    old = rp.Detector(saved(tmp_path / 'old.pth', content() | TILED), threshold='all')
    whole = rp.Detector(saved(tmp_path / 'whole.pth', content()), threshold='all', tile=64)
    assert_same(old(save_deep(tmp_path / 'a.tif', plain_picture(0))), whole(plain_picture(0)))


def test_it_scores_alike_alone_with_its_config_and_exported(survey, tmp_path):
    old = saved(tmp_path / 'old.pth', format_1.model_file() | TILED)
    exported, config = rp.export(old, tmp_path / 'new.onnx').path, Project(tmp_path / 'p').config
    expected = rp.Detector(old, threshold='all')(survey / 'e.tif')
    assert_same(rp.Detector(exported, threshold='all')(survey / 'e.tif'), expected)
    assert_same(rp.Detector(old, config=config, threshold='all')(survey / 'e.tif'), expected)
    scores = [
        rp.evaluate(file, config=own, data=survey, work_dir=tmp_path / str(at))
        for at, (file, own) in enumerate([(old, None), (old, config), (exported, None)])
    ]
    for scored in scores:
        (result,) = scored.details.results
        np.testing.assert_allclose(np.sort(result.scores), np.sort(expected.scores), atol=1e-4)
        assert average_precisions(scored.metrics) == pytest.approx(
            average_precisions(scores[0].metrics), abs=0.002
        )


def test_a_checkpoint_resumes_only_with_its_own_tile(survey, tmp_path):
    project, work = Project(tmp_path / 'project'), tmp_path / 'run'
    work.mkdir()
    saved(work / 'epoch_2.pth', format_1.checkpoint() | TILED)
    where = dict(data=survey, work_dir=work, bands='4,2,1', resume=True)
    with pytest.raises(rp.UserError, match='Then: Images are read by tiles of 64 px'):
        rp.train(project.config, **where, tile=96)
    rp.train(project.config, **where)
    rates = [format_1.rate_after(step) for step in range(8, 12)]
    assert [rate for _, rate, _ in Mishap.seen] == pytest.approx(rates)
    assert read(work / 'epoch_3.pth')['optimizer']['state'][0]['step'] == 12


def test_an_image_size_is_remembered(tmp_path):
    project = Project(tmp_path / 'project')
    old = saved(tmp_path / 'epoch_2.pth', format_1.checkpoint() | SIZED)
    detector = rp.Detector(old, config=project.config)  # Which says 64.
    assert next(detector.network_inputs(picture(0, 192, 128))).shape == (64, 96, 3)
    with pytest.raises(rp.UserError, match='was trained with --image-size 96'):
        rp.train(project.config, data=project.data, work_dir=tmp_path, resume=True)


def test_an_onnx_file_keeps_its_tile_and_bands(tmp_path):
    graph = onnx.parser.parse_model(format_1.GRAPH)
    onnx.helper.set_model_props(graph, METADATA)
    onnx.save(graph, tmp_path / 'old.onnx')
    detector = rp.Detector(tmp_path / 'old.onnx', device='cpu', batch_size=1)
    image = save_deep(tmp_path / 'a.tif', plain_picture(0, 112))
    tiles = [plain_picture(0, 112)[:, x : x + 64] for x in (0, 48)]
    np.testing.assert_array_equal(list(detector.network_inputs(image)), tiles)
    assert sorted(detector(image).boxes.tolist()) == [[4, 8, 20, 24], [52, 8, 68, 24]]
