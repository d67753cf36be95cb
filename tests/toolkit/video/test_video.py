import sys
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.deploy import picture, read_predictions, save_lively_model, save_picture, table
from PIL import Image

from retina_plugin import Detector, save_predictions
from retina_plugin.commands.cli import main
from retina_plugin.errors import UserError
from retina_plugin.toolkit.video.files import read_frames
from retina_plugin.toolkit.video.frames import BrokenVideo

av = pytest.importorskip('av')
pytestmark = pytest.mark.filterwarnings('ignore:The cap of')


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth')


def save_video(
    path, times=range(0, 1200, 40), size=(96, 64), turn=None, sound=0, codec='h264', **settings
):
    """Frames at `times` in ms, whose red top left corner widens. `sound` is in seconds."""
    options = dict(movflags='faststart') if path.suffix == '.mp4' else {}
    noise = np.random.default_rng(0).integers(0, 40, (len(times), *size[::-1], 3), dtype=np.uint8)
    with av.open(str(path), 'w', options=options) as file:
        stream = file.add_stream(codec, 25, settings)
        stream.width, stream.height = size
        stream.pix_fmt = 'yuv444p' if size[0] % 2 else 'yuvj420p' if codec == 'mjpeg' else 'yuv420p'
        stream.codec_context.time_base = Fraction(
            1, 1000 if codec == 'h264' and path.suffix != '.avi' else 25
        )
        stream.codec_context.gop_size = 10
        if turn:
            stream.set_display_rotation(*turn)
        audio = file.add_stream('aac', 8000, layout='mono') if sound else None
        for number, (time, pixels) in enumerate(zip(times, noise)):
            pixels[:20, : 20 + number] = 220, 30, 30
            frame = av.VideoFrame.from_ndarray(pixels, 'rgb24')
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), 'f'), 'fltp', 'mono')
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return str(path)


def opencv_frames(path):
    """A second decoder's RGB frames, which it turns as the file says."""
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        yield frame[..., ::-1].astype(int)


def test_each_frame_is_predicted_counted_and_cropped_under_its_number(tmp_path, model):
    video, out = save_video(tmp_path / 'a.mkv', range(0, 280, 40)), tmp_path / 'out'
    save_picture(tmp_path / 'b.png')
    flags = ['--frame-step', '3', '--counts', '--csv', '--crops', '--coco']
    assert main(['predict', model, str(tmp_path), '--out', str(out), *flags]) == 0
    expected = Detector(model)([pixels for _, pixels in read_frames(video)][::3])
    rows = [row for row in read_predictions(out) if row['file_name'] == 'a.mkv']
    for number, found in zip([0, 3, 6], expected, strict=True):
        mine = [row for row in rows if (row['frame'], row['time']) == (number, number / 25)]
        assert len(found) and [row['score'] for row in mine] == pytest.approx(
            found.scores, abs=1e-4
        )
        assert ['a.mkv', str(number), *map(str, found.counts.values())] in table(out / 'counts.csv')
        assert len(list(out.glob(f'crops/*/a.mkv_00000{number}_*.jpg'))) == len(found)
    assert [row[1] for row in table(out / 'counts.csv')] == ['frame', '0', '3', '6', '']
    assert table(out / 'predictions.csv')[1][-2:] == ['0', '0.0']
    assert 'a.mkv' not in (out / 'pseudo_labels.json').read_text()
    drawn = list(opencv_frames(out / 'drawn' / 'a.mkv.mp4'))
    assert len(drawn) == 3 and drawn[0][30:].max() > 200  # Only a box is bright down there.


def test_the_drawn_video_keeps_uneven_times_and_colours_and_suits_a_browser(tmp_path, model):
    times = [0, 30, 60, 500, 510, 2000]
    video, out = save_video(tmp_path / 'a.mp4', times, (95, 63)), tmp_path / 'out'
    summary = save_predictions(model, video, out, threshold=1, counts=True)
    assert summary.frames == 6 and not summary.broken
    assert table(out / 'counts.csv')[1:] == [['a.mp4', str(n), '0', '0', '0'] for n in range(6)]
    content = (out / 'drawn' / 'a.mp4').read_bytes()
    assert content.index(b'moov') < content.index(b'mdat')
    with av.open(str(out / 'drawn' / 'a.mp4')) as file:
        codec, frames = file.streams.video[0].codec_context, list(file.decode())
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ('h264', 'yuv420p', 96, 64)
    assert [round(frame.time * 1000) for frame in frames] == times
    assert frames[0].to_ndarray(format='rgb24')[8, 8] == pytest.approx([220, 30, 30], abs=8)


@pytest.mark.parametrize('degrees', [90, 180, -90])
def test_a_phones_rotation_is_followed(tmp_path, degrees):
    video = save_video(tmp_path / 'a.mp4', [0], turn=[degrees])
    ((_, pixels),), (expected,) = read_frames(video), opencv_frames(video)
    assert pixels[5, 5, 0] < 100 and np.abs(pixels - expected).mean() < 2


def test_tags_need_not_be_utf8(tmp_path):
    path = Path(save_video(tmp_path / 'a.mp4', [0]))
    before, _, after = path.read_bytes().rpartition(b'Lavf')  # The name of the program.
    assert before
    path.write_bytes(before + b'caf\xe9' + after)
    assert len(list(read_frames(str(path)))) == 1


def test_a_mirrored_video_is_mirrored(tmp_path):
    ((_, pixels),) = read_frames(save_video(tmp_path / 'a.mp4', [0], turn=[0, True]))
    assert pixels[5, -5, 0] > 200 > pixels[5, 5, 0]


@pytest.mark.parametrize(
    ('name', 'codec'), [('a.mp4', 'h264'), ('a.mkv', 'h264'), ('a.avi', 'mpeg4'), ('a.flv', 'h264')]
)
def test_a_video_cut_short_gives_its_first_frames_and_says_where_it_stopped(tmp_path, name, codec):
    path = tmp_path / name
    whole = [pixels for _, pixels in read_frames(save_video(path, codec=codec))]
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 85 // 100])
    frames = []
    with pytest.raises(BrokenVideo) as error:
        for _, pixels in read_frames(str(path)):
            frames.append(pixels)
    assert len(whole) == 30 > len(frames) and f'after frame {len(frames) - 1},' in str(error.value)
    np.testing.assert_array_equal(frames, whole[: len(frames)])


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv', 'a.ts'])
def test_sound_that_outlasts_the_pictures_is_no_damage(tmp_path, name):
    assert len(list(read_frames(save_video(tmp_path / name, sound=3)))) == 30


def test_a_broken_video_keeps_its_frames_and_the_next_file_is_still_read(tmp_path, model, capsys):
    path, out = tmp_path / 'a.mp4', tmp_path / 'out'
    save_video(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    (tmp_path / 'b.mp4').write_text('not a video')
    save_video(tmp_path / 'c.mp4', [0, 40])
    assert main(['predict', model, str(tmp_path), '--out', str(out), '--counts']) == 3
    names = [row[0] for row in table(out / 'counts.csv')]
    kept, warnings = names.count('a.mp4'), capsys.readouterr().err
    assert f'after frame {kept - 1},' in warnings and 'b.mp4 could not be read' in warnings
    assert len(list(opencv_frames(out / 'drawn' / 'a.mp4'))) == kept > 0
    assert len(list(opencv_frames(out / 'drawn' / 'c.mp4'))) == names.count('c.mp4') == 2


@pytest.mark.parametrize('options', [dict(coco=True), dict(geojson=True), dict(frame_step=0)])
def test_what_a_video_cannot_give_is_refused(tmp_path, model, options):
    with pytest.raises(UserError, match='is a video|frame-step'):
        save_predictions(model, save_video(tmp_path / 'a.mp4', [0]), tmp_path / 'out', **options)


def read_all(path):
    """The frames, and what was said of damage."""
    frames = []
    try:
        frames.extend(read_frames(str(path)))
    except BrokenVideo as error:
        return frames, str(error)
    return frames, ''


@pytest.mark.parametrize(
    ('codec', 'reordered', 'times'),
    [
        ('mjpeg', '0', [0, 40, 2000, 2040]),
        ('mpeg4', '0', [0, 40, 2000, 2040]),
        ('h264', '0', [0, 40, 2000, 2040]),
        ('mpeg4', '2', range(0, 480, 40)),
        ('h264', '2', range(0, 480, 40)),
    ],
)
def test_an_avi_keeps_its_times_through_dropped_frames(tmp_path, codec, reordered, times):
    frames, said = read_all(save_video(tmp_path / 'a.avi', times, codec=codec, bf=reordered))
    assert [round(frame.time * 1000) for frame, _ in frames] == list(times) and not said


@pytest.mark.parametrize('start', [0, 200, 3_600_000])
@pytest.mark.parametrize('codec', ['h264', 'mpeg2video'])
def test_time_runs_on_through_joined_recordings(tmp_path, codec, start):
    times = range(0, 480, 40), range(start, start + 480, 40)
    parts = [Path(save_video(tmp_path / 'a.ts', each, codec=codec)).read_bytes() for each in times]
    (tmp_path / 'a.ts').write_bytes(b''.join(parts))
    frames, said = read_all(tmp_path / 'a.ts')
    assert [round(frame.time * 1000) for frame, _ in frames] == [*range(0, 960, 40)] and not said


@pytest.mark.parametrize(
    ('name', 'codec', 'bad', 'lost', 'named'),
    [
        ('a.avi', 'mjpeg', 0, [0], 'frame 0.'),
        ('a.mkv', 'mjpeg', 13, [13], 'frame 13.'),
        ('a.avi', 'mpeg4', 13, range(13, 20), 'frames 13 to 19.'),
        ('a.mp4', 'h264', 0, range(10), 'frames 0 to 9.'),
        ('a.mp4', 'h264', 10, range(10, 20), 'frames 10 to 19.'),
    ],
)
def test_a_damaged_frame_loses_only_what_builds_on_it(tmp_path, name, codec, bad, lost, named):
    whole, _ = read_all(save_video(path := tmp_path / name, codec=codec, sc_threshold='0'))
    with av.open(str(path)) as file:
        packet = bytes(list(file.demux())[bad])
    path.write_bytes(path.read_bytes().replace(packet, b'\x7f' * len(packet)))
    frames, said = read_all(path)
    assert named in said and len(frames) == 30 - len(lost)
    for frame, pixels in frames:
        assert frame.number not in lost and frame.time == pytest.approx(frame.number / 25)
        np.testing.assert_array_equal(pixels, whole[frame.number][1])


@pytest.mark.parametrize('name', ['a.png', 'a.tif'])
def test_an_image_with_frames_is_predicted_as_a_video_is(tmp_path, model, monkeypatch, name):
    monkeypatch.setitem(sys.modules, 'av', None)
    first, *rest = frames = [Image.fromarray(picture(seed)) for seed in range(3)]
    first.save(path := tmp_path / name, save_all=True, append_images=rest, duration=250)
    summary = save_predictions(model, path, out := tmp_path / 'out', counts=True, frame_step=2)
    detector, rows = Detector(model), read_predictions(out)
    for number in (0, 2):
        time = number / 4 if name == 'a.png' else None
        scores = [row['score'] for row in rows if (row['frame'], row['time']) == (number, time)]
        assert scores and scores == pytest.approx(detector(frames[number]).scores, abs=1e-4)
        assert (out / 'drawn' / f'{name}_00000{number}.jpg').is_file()
    assert summary.frames == 2 and [row[1] for row in table(out / 'counts.csv')[1:]] == ['0', '2']
    with pytest.warns(UserWarning, match='only the first'):
        detector(path)


def test_a_recording_that_starts_between_keyframes_is_not_damaged(tmp_path):
    path = save_video(tmp_path / 'a.mkv', sc_threshold='0')
    with av.open(path) as whole, av.open(str(tmp_path / 'b.mkv'), 'w') as part:
        stream = part.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[3:-1]:
            packet.stream = stream
            part.mux(packet)
    frames, said = read_all(tmp_path / 'b.mkv')
    assert len(frames) == 20 and not said


def test_without_pyav_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, 'av', None)
    with pytest.raises(UserError, match=r'retina-plugin\[video\]'):
        next(read_frames('a.mp4'))
