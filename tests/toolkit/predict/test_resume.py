"""A job keeps what it has done, however it ends, and resuming gives the files of a whole one."""

import errno
import itertools
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import rasterio
from helpers.deploy import picture, save_geotiff, save_lively_model, save_picture, table
from PIL import Image

from retina_plugin import UserError, save_predictions
from retina_plugin.commands.cli import main
from retina_plugin.toolkit.predict.torch_network import TorchNetwork
from retina_plugin.toolkit.video.files import video_writer
from retina_plugin.toolkit.video.frames import Frame

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
EVERYTHING = dict(csv=True, counts=True, coco=True, crops=True, labels='yolo', batch_size=2)


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp('model') / 'model.pth'
    return save_lively_model(path, thresholds=dict.fromkeys(['cat', 'dog', 'πουλί'], 0.6))


@pytest.fixture
def photos(tmp_path):
    for seed in range(7):
        save_picture(tmp_path / 'in' / f'{seed}.jpg', seed)
    return tmp_path / 'in'


@pytest.fixture
def network(monkeypatch):
    """Counts the images that the network is given, and calls `stop` once `limit` have been."""

    class Watch:
        seen = 0
        limit = None

        def stop(self):
            raise KeyboardInterrupt

        def stop_after(self, limit):
            self.seen = 0
            self.limit = limit

    watch, real = Watch(), TorchNetwork.__call__

    def watched(self, images, decoding):
        if watch.limit is not None and watch.seen >= watch.limit:
            watch.stop()
        watch.seen += len(images)
        return real(self, images, decoding)

    monkeypatch.setattr(TorchNetwork, '__call__', watched)
    return watch


def contents(folder):
    """Every file's bytes. The hidden records hold dates, so only their names count."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob('*') if path.is_file()}
    return {name: path.name[0] == '.' or path.read_bytes() for name, path in files.items()}


def stopped(network, limit, *args, **options):
    network.stop_after(limit)
    with pytest.raises(KeyboardInterrupt):
        save_predictions(*args, **options)
    network.stop_after(None)


def test_photos_and_videos_stopped_again_and_again_end_as_if_never_stopped(
    tmp_path, model, photos, network
):
    pytest.importorskip('trackers')
    with video_writer(photos / '3.mp4', (120, 90)) as write:
        for number in range(7):
            pixels = picture(0, 140, 90)[:, 2 * number :][:, :120]
            write(Image.fromarray(pixels), Frame(number, number / 25, 1 / 25))
    first, *rest = (Image.fromarray(picture(seed)) for seed in range(3))
    first.save(photos / '5.tif', save_all=True, append_images=rest)
    (photos / '1.png').write_text('not an image')
    options = dict(EVERYTHING, track=True)
    whole = save_predictions(model, photos, tmp_path / 'whole', **options)
    assert (whole.images, whole.frames, whole.skipped) == (7, 10, 1) and whole.objects

    out = tmp_path / 'out'
    for _ in range(4):
        stopped(network, 4, model, photos, out, resume=True, **options)
    resumed = save_predictions(model, photos, out, resume=True, **options)
    assert 0 < network.seen <= 7
    assert contents(out) == contents(tmp_path / 'whole')
    resumed.outputs = whole.outputs
    assert resumed == whole


def test_a_map_layer_joins_images_from_before_and_after_a_stop(tmp_path, model, network):
    (tmp_path / 'in').mkdir()
    for number in range(3):
        transform = rasterio.Affine(0.1, 0, 404_000 + number / 10, 0, -0.1, 3_285_000)
        save_geotiff(tmp_path / f'in/{number}.tif', 'EPSG:32617', transform)
    options = dict(geojson=True, batch_size=1)
    whole = save_predictions(model, tmp_path / 'in', tmp_path / 'whole', **options)
    stopped(network, 2, model, tmp_path / 'in', tmp_path / 'out', **options)
    resumed = save_predictions(model, tmp_path / 'in', tmp_path / 'out', resume=True, **options)
    assert network.seen == 1 and resumed.repeats == whole.repeats > 0
    assert contents(tmp_path / 'out') == contents(tmp_path / 'whole')


def test_a_large_image_goes_on_at_its_next_tile(tmp_path, model, network):
    image = save_picture(tmp_path / 'map.tif', 0, 250, 225)
    options = dict(tile=32, overlap=4, batch_size=4, threshold=0.7)
    assert save_predictions(model, image, tmp_path / 'whole', **options).detections
    assert network.seen == 9 * 8
    out = tmp_path / 'out'
    stopped(network, 40, model, image, out, **options)
    tiles = out / 'unfinished/tiles/0.jsonl'
    tiles.write_bytes(tiles.read_bytes()[:-10])  # The last batch is no longer whole.
    stopped(network, 20, model, image, out, resume=True, **options)
    save_predictions(model, image, out, resume=True, **options)
    assert network.seen == 72 - 36 - 20 and contents(out) == contents(tmp_path / 'whole')


@pytest.mark.parametrize(('number', 'status'), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_usable_tables_and_the_earlier_outputs(
    tmp_path, model, photos, network, capsys, number, status, request
):
    # A test run that is started in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    out = tmp_path / 'out'
    words = ['predict', model, str(photos), '--out', str(out), '--counts', '--batch-size=2']
    assert main(words) == 0
    assert 'ms an image' in capsys.readouterr().out
    earlier = contents(out)
    network.stop = lambda: signal.raise_signal(number)
    network.stop_after(4)
    assert main(words) == status
    said = capsys.readouterr().err
    assert (
        'Stopped after 4 images' in said and str(out / 'unfinished') in said and '--resume' in said
    )
    assert table(out / 'unfinished/counts.csv') == table(out / 'counts.csv')[:5]
    assert len(list(out.glob('unfinished/drawn/*'))) == 4
    assert earlier.items() < contents(out).items()


@pytest.mark.parametrize(('harm', 'redone'), [('cut line', 5), ('empty picture', 5), ('none', 3)])
def test_what_a_kill_or_a_power_cut_leaves_is_resumed(
    tmp_path, model, photos, network, harm, redone
):
    save_predictions(model, photos, tmp_path / 'whole', **EVERYTHING)
    out = tmp_path / 'out'
    stopped(network, 4, model, photos, out, **EVERYTHING)
    journal = out / 'unfinished/journal.jsonl'
    if harm == 'cut line':
        journal.write_bytes(journal.read_bytes()[:-30])
    if harm == 'empty picture':
        (out / 'unfinished/drawn/2.jpg').write_bytes(b'')
    save_predictions(model, photos, out, resume=True, **EVERYTHING)
    assert network.seen == redone and contents(out) == contents(tmp_path / 'whole')


@pytest.mark.parametrize('last', ['data.yaml', '3.jpg', 'counts.csv'])
def test_a_stop_while_the_files_move_into_place_loses_nothing(
    tmp_path, model, photos, network, monkeypatch, last
):
    out = tmp_path / 'out'
    save_predictions(model, photos, tmp_path / 'whole', **EVERYTHING)
    save_predictions(model, photos, out, threshold=0.5, **EVERYTHING)

    def move(source, target, real=shutil.move):
        if Path(target).name == last:
            raise KeyboardInterrupt
        return real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, 'move', move)
        stopped(network, None, model, photos, out, **EVERYTHING)
    save_predictions(model, photos, out, resume=True, **EVERYTHING)
    assert network.seen == 0 and contents(out) == contents(tmp_path / 'whole')


def test_another_model_other_settings_and_other_inputs_are_refused_by_name(
    tmp_path, model, photos, network
):
    out = tmp_path / 'out'
    stopped(network, 4, model, photos, out, counts=True)
    kept = contents(out)

    def refused(match, model=model, **options):
        with pytest.raises(UserError, match=match):
            save_predictions(model, photos, out, resume=True, **dict(counts=True) | options)
        assert contents(out) == kept

    refused('The model was a file with', save_lively_model(tmp_path / 'other.pth', bias=-3))
    refused('--threshold was not given, and is now 0.5', threshold=0.5)
    refused('--counts was given, and is now not given', counts=False)
    save_picture(photos / '35.jpg')
    refused('35.jpg was not one of its inputs')
    (photos / '35.jpg').unlink()
    (photos / '2.jpg').rename(tmp_path / '2.jpg')
    refused('2.jpg was one of its inputs')
    save_picture(photos / '2.jpg', seed=9)
    refused('2.jpg has changed')
    os.replace(tmp_path / '2.jpg', photos / '2.jpg')
    copy = shutil.copy(model, tmp_path / 'copy.pth')
    assert save_predictions(copy, photos, out, resume=True, counts=True, batch_size=1).images == 7


def test_a_job_that_is_started_again_by_mistake_can_still_be_resumed(
    model, photos, network, capsys
):
    stopped(network, 4, model, photos, photos)
    assert save_predictions(model, photos, photos).images == 7
    (aside,) = photos.glob('earlier_*')
    assert f'--resume --out {aside}' in capsys.readouterr().err
    network.stop_after(None)
    assert save_predictions(model, photos / '*.jpg', aside, resume=True).images == 7
    assert network.seen == 3


def test_the_users_own_unfinished_folder_is_refused(tmp_path, model, photos):
    save_picture(tmp_path / 'unfinished/sketch.png')
    with pytest.raises(UserError, match='unfinished is in the way'):
        save_predictions(model, photos, tmp_path)
    assert os.listdir(tmp_path / 'unfinished') == ['sketch.png']


def test_a_second_job_in_the_folder_is_refused_while_the_first_runs(
    tmp_path, model, photos, network
):
    out, errors = tmp_path / 'out', []

    def second():
        for resume in (False, True):
            try:
                save_predictions(model, photos, out, resume=resume)
            except UserError as error:
                errors.append(str(error))

    def run_second():
        network.limit = None
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()

    network.stop = run_second
    network.stop_after(4)
    assert save_predictions(model, photos, out).images == 7
    assert len(errors) == 2 and all(
        'Another `retina predict` is running' in said for said in errors
    )
    save_predictions(model, photos, tmp_path / 'alone')
    assert contents(out) == contents(tmp_path / 'alone')


@pytest.mark.parametrize('full_at', ['drawn', 'crops', 'journal', 'label_images', 'labels', 'csv'])
def test_a_full_disk_gets_a_message_and_the_job_resumes(
    tmp_path, model, photos, monkeypatch, full_at
):
    out = tmp_path / 'out'
    save_predictions(model, photos, tmp_path / 'whole', **EVERYTHING)
    files = itertools.count(1)

    def open_until_full(path, mode='r', *args, real=open, **options):
        is_there = full_at in str(path).partition('unfinished')[2]
        if mode[0] in 'wa' and is_there and next(files) >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(UserError, match='Free some space'):
        patch.setattr('builtins.open', open_until_full)
        save_predictions(model, photos, out, **EVERYTHING)
    save_predictions(model, photos, out, resume=True, **EVERYTHING)
    assert contents(out) == contents(tmp_path / 'whole')
    assert json.loads((out / 'predictions.json').read_bytes())
