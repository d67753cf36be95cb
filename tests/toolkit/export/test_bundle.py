"""A bundle, run where it can import only what its requirements name."""

import subprocess
import sys

import pytest
import rasterio
from helpers.deploy import picture, read_predictions, save_lively_model, save_picture, stock_config
from PIL import Image

from retina_plugin import export, save_predictions
from retina_plugin.errors import UserError
from retina_plugin.runtime import standalone
from retina_plugin.runtime.onnx_network import OnnxNetwork

pytestmark = pytest.mark.filterwarnings('ignore:The cap of', 'ignore:Dataset has no geotransform')
ONLY_REQUIREMENTS = """
import runpy, sys

class Uninstalled:
    def find_spec(self, name, *_):
        allowed = {'numpy', 'cv2', 'onnxruntime', 'retina_plugin', *sys.stdlib_module_names}
        if name.partition('.')[0] not in allowed and not name.startswith('_sysconfigdata'):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Uninstalled())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name='__main__')
"""


def run(bundle, *words):
    command = [sys.executable, '-I', '-c', ONLY_REQUIREMENTS, bundle / 'predict.py', *words]
    return subprocess.run(command, cwd=bundle.parent, capture_output=True, text=True)


@pytest.fixture(scope='module')
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp('images')
    save_picture(folder / 'a.png', 0, 150, 100)
    exif = Image.Exif()
    exif[0x0112] = 6
    (folder / 'día 2').mkdir()
    Image.fromarray(picture(1)).save(folder / 'día 2' / 'a.jpg', exif=exif)
    pixels = picture(2)
    pixels[:, :50] = 255
    layout = dict(dtype='uint8', nodata=255, compress='lzw')
    with rasterio.open(folder / 'map.tif', 'w', 'GTiff', 120, 90, 3, **layout) as file:
        file.write(pixels.transpose(2, 0, 1))
    return folder


@pytest.fixture(scope='module')
def bundle(tmp_path_factory, model):
    return export(model, bundle=tmp_path_factory.mktemp('bundle') / 'detector').bundle


@pytest.mark.parametrize(
    ('given', 'options'),
    [
        ({}, {}),
        (dict(tile=64), {}),
        (dict(views=[dict(zoom=0.5, tile=96, limit=20)]), dict(no_nms=True)),
        (dict(views=[dict(zoom=2, tile=96, limit=20)]), {}),
    ],
    ids=['whole', 'tiles', 'a coarser view and no nms', 'a finer view'],
)
def test_it_writes_the_file_that_predict_writes(tmp_path, images, given, options):
    model = save_lively_model(tmp_path / 'model.pth', stock_config({'model_input': given}))
    exported = export(model, bundle=tmp_path / 'written', **options)
    save_predictions(exported.path, images, tmp_path / 'expected', no_pictures=True)
    done = run(exported.bundle.rename(tmp_path / 'moved'), images, '--out', 'found')
    assert (done.returncode, done.stderr) == (0, '')
    found = read_predictions(tmp_path / 'found')
    assert found == read_predictions(tmp_path / 'expected')
    assert {row['file_name'] for row in found} == {'a.png', 'día 2/a.jpg', 'map.tif'}


def test_it_requires_three_libraries(bundle):
    lines = (bundle / 'requirements.txt').read_text().splitlines()[1:]
    names = [line.partition('>')[0] for line in lines]
    assert names == ['numpy', 'onnxruntime', 'opencv-python-headless']


def test_what_it_cannot_read_is_named_and_the_rest_is_written(tmp_path, bundle):
    save_picture(tmp_path / 'a.webp')
    save_picture(tmp_path / 'b.png')
    (tmp_path / 'c.mp4').write_bytes(b'a video')
    (tmp_path / 'd.jpg').write_bytes(b'\xff\xd8\xff\xe0')
    done = run(bundle, tmp_path, '--out', tmp_path / 'out', '--threshold', '0.1')
    assert done.returncode == 3
    webp, video, cut = done.stderr.splitlines()
    assert 'pip install pillow' in webp and 'retina predict' in video and 'truncated' in cut
    found = read_predictions(tmp_path / 'out')
    assert {row['file_name'] for row in found} == {'b.png'}
    assert 0.1 <= min(row['score'] for row in found) < 0.2


def test_neither_it_nor_export_writes_over_a_strangers_file(tmp_path, model, bundle, images):
    for name in ('predictions.json', 'predict.py'):
        (tmp_path / name).write_text('theirs')
    done = run(bundle, images, '--out', tmp_path)
    assert done.returncode == 1 and done.stderr.startswith('error: ')
    with pytest.raises(UserError, match='predict.py is in the way'):
        export(model, bundle=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['theirs'] * 2


def test_a_stopped_job_keeps_its_work_and_resumes(tmp_path, bundle, monkeypatch, capsys):
    for seed in range(5):
        save_picture(tmp_path / 'in' / f'{seed}.png', seed)
    (tmp_path / 'in/1.jpg').write_text('not an image')
    runs = []

    def stops_at_the_fourth(*args, real=OnnxNetwork.__call__):
        runs.append(args)
        if len(runs) == 4:
            raise KeyboardInterrupt
        return real(*args)

    def predict(out, *flags):
        monkeypatch.setattr(sys, 'argv', ['predict.py', 'in', '--out', out, *flags])
        return standalone.main(bundle / 'model.onnx')

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(OnnxNetwork, '__call__', stops_at_the_fourth)
    assert predict('out') == 130 and 'Stopped after 3 images' in capsys.readouterr().err
    so_far = read_predictions(tmp_path / 'out/unfinished')
    assert {row['file_name'] for row in so_far} == {'0.png', '1.png', '2.png'}
    with open('out/unfinished/journal.jsonl', 'ab') as journal:
        journal.write(b'{"input": 4, "ro')  # As a kill may leave it.

    assert predict('out', '--resume', '--threshold', '0.5') == 1
    assert '--threshold was not given, and is now 0.5' in capsys.readouterr().err
    with pytest.raises(UserError, match="The program was a bundle's"):
        save_predictions(bundle / 'model.onnx', 'in', 'out', resume=True)
    assert predict('out', '--resume') == 3 and len(runs) == 6
    assert predict('whole') == 3
    assert read_predictions(tmp_path / 'out') == read_predictions(tmp_path / 'whole')
    assert not (tmp_path / 'out/unfinished').exists()


def test_a_bundle_is_replaced_by_the_next(model, bundle):
    before = sorted(bundle.iterdir())
    export(model, bundle=bundle)
    assert sorted(bundle.iterdir()) == before


@pytest.mark.parametrize('options', [{}, dict(out='m.onnx', bundle='b')])
def test_export_takes_one_of_out_and_bundle(model, options):
    with pytest.raises(UserError, match='either --out FILE.onnx or --bundle DIR'):
        export(model, **options)
