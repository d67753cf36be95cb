"""Reading a video frame by frame, and writing one that a browser plays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from retina_plugin import limits
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write, new_file
from retina_plugin.optional import require
from retina_plugin.progress import progress
from retina_plugin.toolkit.video.frames import Damage, Frame
from retina_plugin.toolkit.video.stream import timed_frames

_TICK = Fraction(1, 90_000)  # Seconds. MPEG's clock, which the usual frame rates divide.
_USUAL_RATE = 25  # Frames a second, for a file that states none.
_INDEX_FIRST = dict(movflags='faststart')
# Each second is given to the system as it ends, with an index of its own.
_IN_FRAGMENTS = dict(
    movflags='empty_moov+default_base_moof', frag_duration='1000000', flush_packets='1'
)


def read_frames(path: str, step: int = 1) -> Iterator[tuple[Frame, np.ndarray]]:
    """Every `step`th frame, with its (H, W, 3) RGB pixels as a player shows them.

    Raises:
        BrokenVideo: After the last frame, if some were damaged or the file is cut short.
        UserError: No frame can be read, or PyAV is not installed.
    """
    av = require('av', 'Video')
    damage = Damage(path)
    matrix = None
    # Before 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
    lenient = dict(metadata_errors='replace') if int(av.__version__.split('.')[0]) < 19 else {}
    try:
        with av.open(path, **lenient) as container:
            stream = container.streams.best('video')
            if stream is None or stream.codec_context is None:
                raise UserError(f'{path} holds no video that can be decoded.')
            if stream.width * stream.height > limits.MAX_PIXELS:
                raise UserError(f'{path} has frames of over {limits.MAX_PIXELS:,} pixels.')
            rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
            total = stream.frames or round((container.duration or 0) / av.time_base * rate)
            with progress(Path(path).name, total=total or None) as bar:
                for number, (time, frame) in enumerate(timed_frames(container, stream, rate)):
                    place = Frame(number, time, step / rate)
                    if damage.is_whole(place, frame):
                        matrix = _display_matrix(frame) if matrix is None else matrix
                        if number % step == 0:
                            yield place, _as_shown(frame, stream.sample_aspect_ratio or 1, matrix)
                    bar.update()
    except (av.FFmpegError, EOFError) as error:
        damage.report(getattr(error, 'strerror', None) or error)
    damage.report()


def _display_matrix(frame: Any) -> np.ndarray:
    """(2, 2): where a player puts the stored x axis, and the stored y axis."""
    data = frame.side_data.get('DISPLAYMATRIX')
    return np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2] if data else np.eye(2)


def _as_shown(frame: Any, pixel_aspect: Fraction | int, matrix: np.ndarray) -> np.ndarray:
    pixels = frame.to_ndarray(format='rgb24', width=max(round(frame.width * pixel_aspect), 1))
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    across, down = (-1 if value < 0 else 1 for value in matrix.diagonal())
    return np.ascontiguousarray(pixels[::down, ::across])


@contextmanager
def video_writer(
    path: Path, size: tuple[int, int], live: bool = False
) -> Iterator[Callable[[Image.Image, Frame], None]]:
    """H.264 in MP4, in which each picture keeps its time. An odd side grows by one pixel.

    Args:
        live: The pictures can't be had again, so the file is playable at any moment, and stays
            after a failure. Otherwise it is written whole or not at all.
    """
    av = require('av', 'Video')
    last = -1
    width, height = (side + side % 2 for side in size)  # Browsers need colour at half size.
    # With no frames out of order, the last one's length is the one that the file states.
    encoding = dict(crf='20', preset='veryfast', bf='0')
    if live:
        encoding['tune'] = 'zerolatency'  # Or the encoder would hold frames back.
    open_file = new_file if live else atomic_write
    layout = _IN_FRAGMENTS if live else _INDEX_FIRST
    # FFmpeg opens the file by name, since it reads it back to put the index first.
    with (
        open_file(path) as file,
        av.open(str(Path(file.name).absolute()), 'w', 'mp4', dict(layout)) as video,
    ):
        stream = video.add_stream('h264', options=encoding)
        stream.width, stream.height, stream.pix_fmt = width, height, 'yuv420p'
        codec = stream.codec_context
        stream.time_base = codec.time_base = _TICK
        codec.colorspace = codec.color_primaries = codec.color_trc = 1  # BT.709
        duration = 0

        def mux(picture: Any) -> None:
            for packet in stream.encode(picture):
                packet.duration = duration
                video.mux(packet)

        def write(picture: Image.Image, frame: Frame) -> None:
            nonlocal last, duration
            if picture.size != size:  # A stream may change size on the way.
                picture = picture.resize(size)
            pixels = np.asarray(picture)
            if (width, height) != size:
                extra = [(0, height - size[1]), (0, width - size[0]), (0, 0)]
                pixels = np.pad(pixels, extra, 'edge')
            shown = av.VideoFrame.from_ndarray(pixels, 'rgb24')
            shown = shown.reformat(
                format='yuv420p', dst_colorspace='itu709', dst_color_range='MPEG'
            )
            shown.pts = last = max(round((frame.time or 0) / _TICK), last + 1)
            shown.time_base = _TICK
            duration = round(frame.duration / _TICK)
            mux(shown)

        yield write
        mux(None)
