"""A stand-in for a camera, and a stream that the test serves on the loopback address."""

import base64
import contextlib
import http.server
import io
import queue
import shutil
import threading
import time

import cv2
import numpy as np
import pytest
from helpers.deploy import picture, read_predictions, save_lively_model, table
from PIL import Image

from retina_plugin import Detector, UserError, save_predictions
from retina_plugin.commands.cli import main
from retina_plugin.toolkit.predict.torch_network import TorchNetwork
from retina_plugin.toolkit.video.files import read_frames, video_writer
from retina_plugin.toolkit.video.frames import Frame
from retina_plugin.toolkit.video.live import camera_name

pytestmark = pytest.mark.filterwarnings('ignore:The cap of')
PASSWORD = 'hunter2'


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth')


class Camera:
    """Gives a frame whenever the test has made one."""

    def __init__(self):
        self.made = 0
        self.frames = queue.Queue()
        self.released = threading.Event()
        self.is_idle = threading.Event()

    def make(self, count):
        self.is_idle.clear()
        for _ in range(count):
            self.frames.put(picture(self.made)[..., ::-1].copy())
            self.made += 1

    def read(self):
        if self.frames.empty():
            self.is_idle.set()
        pixels = self.frames.get(timeout=60)
        return pixels is not None, pixels

    def get(self, _):
        return -1

    def release(self):
        self.released.set()


@pytest.fixture
def camera(monkeypatch):
    """Five frames come while the network looks at one. Ctrl-C comes during the fourth."""
    camera, real = Camera(), TorchNetwork.__call__
    monkeypatch.setattr(cv2, 'VideoCapture', lambda number: {0: camera}[number])

    def slow(network, images, decoding):
        if camera.made > 15:
            threading.Timer(0.3, camera.make, [1]).start()
            raise KeyboardInterrupt
        camera.make(5)
        while not (camera.is_idle.wait(0.01) and camera.frames.empty()):
            pass
        time.sleep(0.02)
        return real(network, images, decoding)

    monkeypatch.setattr(TorchNetwork, '__call__', slow)
    camera.make(1)
    return camera


def test_a_stream_gives_the_newest_frame_each_time_and_lets_the_camera_go(model, camera):
    results = []
    with pytest.raises(KeyboardInterrupt):
        results.extend(Detector(model).stream(0))
    np.testing.assert_array_equal([found.source for found in results], [*map(picture, (0, 5, 10))])
    assert results[0].plot().width == 768 and camera.released.wait(10)


def test_ctrl_c_ends_a_cameras_job_with_all_its_files(tmp_path, model, camera, capsys):
    pytest.importorskip('av')
    assert main(['predict', model, '0', '--out', str(tmp_path), '--counts']) == 0
    rows = [row[:2] for row in table(tmp_path / 'counts.csv')[1:]]
    assert rows == [['camera_0', '0'], ['camera_0', '5'], ['camera_0', '10']]
    assert len(list(read_frames(str(tmp_path / 'drawn/camera_0.mp4')))) == 3
    assert 'that were dropped: 8.' in capsys.readouterr().out
    assert not (tmp_path / 'unfinished').exists() and camera.released.wait(10)


def test_a_killed_cameras_job_keeps_its_video(tmp_path, model, monkeypatch):
    """A copy of the folder in mid-job is what a kill would leave."""
    pytest.importorskip('av')

    def frames(*_):
        for number in range(60):
            yield Frame(number, number / 10, 1 / 10), picture(0)
        shutil.copytree(tmp_path / 'running', tmp_path / 'killed')

    monkeypatch.setattr('retina_plugin.toolkit.predict.reading.live_frames', frames)
    save_predictions(model, 0, tmp_path / 'running')
    summary = save_predictions(model, 0, tmp_path / 'killed', resume=True)
    times = [frame.time for frame, _ in read_frames(str(tmp_path / 'killed/drawn/camera_0.mp4'))]
    assert summary.frames > 40 and len(times) >= summary.frames - 11
    assert times == pytest.approx([number / 10 for number in range(len(times))])


def test_objects_in_sight_at_ctrl_c_are_counted(tmp_path, model, camera):
    pytest.importorskip('trackers')
    summary = save_predictions(model, 0, tmp_path, track=True, no_pictures=True)
    ids = {row['track_id'] for row in read_predictions(tmp_path)} - {None}
    assert summary.objects.total() == len(ids) == len(table(tmp_path / 'tracks.csv')) - 1 > 0


@pytest.fixture
def server(tmp_path):
    """`/live` is 40 frames of motion JPEG, as from a webcam, and `/clip.mp4` is a recording."""
    allowed = 'Basic ' + base64.b64encode(f'me:{PASSWORD}'.encode()).decode()
    jpeg = io.BytesIO()
    Image.fromarray(picture(0)).save(jpeg, 'JPEG')
    part = b'--cut\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n'

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers['Authorization'] != allowed:
                self.answer(401, {'WWW-Authenticate': 'Basic realm="camera"'})
            elif self.path == '/clip.mp4':
                content = (tmp_path / 'clip.mp4').read_bytes()
                self.answer(200, {'Content-Length': len(content)})
                self.wfile.write(content)
            else:
                self.answer(200, {'Content-Type': 'multipart/x-mixed-replace; boundary=cut'})
                with contextlib.suppress(OSError):
                    for _ in range(40):
                        self.wfile.write(part % (len(jpeg.getvalue()), jpeg.getvalue()))
                        time.sleep(0.01)

        def answer(self, status, headers):
            self.send_response(status)
            for key, value in headers.items():
                self.send_header(key, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(('127.0.0.1', 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f'127.0.0.1:{server.server_port}'
        server.shutdown()


@pytest.fixture
def slow_network(monkeypatch):
    def slow(*args, real=TorchNetwork.__call__):
        time.sleep(0.1)
        return real(*args)

    monkeypatch.setenv('no_proxy', '127.0.0.1')
    monkeypatch.setattr(TorchNetwork, '__call__', slow)


def test_a_served_stream_is_read_to_its_end_and_its_password_goes_nowhere(
    tmp_path, model, server, slow_network, capfd
):
    pytest.importorskip('av')
    address, out = f'http://me:{PASSWORD}@{server}/live?key={PASSWORD}', tmp_path / 'out'
    flags = ['--counts', '--csv', '--labels', 'coco']
    assert main(['predict', model, address, '--out', str(out), *flags]) == 0
    rows = table(out / 'counts.csv')[1:]
    assert rows[0][0] == f'stream_127_0_0_1_{server.partition(":")[2]}'
    assert rows[-1][1] == '39' and len(rows) < 30
    assert main(['predict', model, address.replace('me:', 'you:'), '--out', str(out)]) == 1
    said = ''.join(capfd.readouterr())
    assert 'gives no frames' in said and PASSWORD not in said
    for path in out.rglob('*'):
        assert PASSWORD not in path.name
        assert path.is_dir() or PASSWORD.encode() not in path.read_bytes()


def test_no_frame_of_a_served_recording_is_dropped(tmp_path, model, server, slow_network):
    pytest.importorskip('av')
    with video_writer(tmp_path / 'clip.mp4', (120, 90)) as write:
        for number in range(6):
            write(Image.fromarray(picture(number)), Frame(number, number / 25, 1 / 25))
    assert len(list(Detector(model).stream(f'http://me:{PASSWORD}@{server}/clip.mp4'))) == 6


@pytest.mark.parametrize(
    ('address', 'name'),
    [
        ('rtsp://me:secret@door.invalid:554/main', 'stream_door_invalid_554'),
        ('rtsp://me:sec@ret@door.invalid', 'stream_door_invalid'),
        ('rtsp://door.invalid/user=me&password=secret', 'stream_door_invalid'),
        ('rtsp://me:sec/ret@door.invalid', 'stream'),
        ('rtsp://me:sec#ret@door.invalid', 'stream'),
        ('rtsp://me:[secret@door.invalid', 'stream'),
    ],
)
def test_a_streams_name_has_no_part_of_its_password(address, name):
    assert camera_name(address) == name


def test_a_camera_is_the_only_input_and_a_folder_of_its_name_comes_first(
    tmp_path, model, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(cv2, 'VideoCapture')
    (tmp_path / '1').mkdir()
    Image.fromarray(picture(0)).save(tmp_path / '1/a.png')
    assert save_predictions(model, '1', 'out').images == 1
    with pytest.raises(UserError, match='camera_0 must be the only input'):
        save_predictions(model, ['1', '0'], 'out')
