"""Frames from a camera or a stream, which won't wait for the network."""

import itertools
import os
import re
import threading
import time
from collections.abc import Generator
from contextlib import closing
from urllib.parse import urlsplit

import cv2
import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.toolkit.video.frames import Frame

_ADDRESS = re.compile(r'[a-z][a-z0-9+]+://', re.IGNORECASE)
_NUMBER = re.compile(r'[0-9]{1,2}')
_PATIENCE = 10_000  # Milliseconds for which a stream may be silent.
_USUAL_RATE = 30  # Frames a second, for a camera that states none or a senseless one.

_Captured = tuple[Frame, np.ndarray]  # With BGR pixels.


def is_camera(given: object) -> bool:
    """Whether it is a camera's number or a stream's address. A file of that name comes first."""
    if isinstance(given, str):
        return bool(_NUMBER.fullmatch(given) or _ADDRESS.match(given)) and not os.path.exists(given)
    return isinstance(given, int)


def camera_name(camera: int | str) -> str:
    """What messages and outputs call it, such as `camera_0` or `stream_10_0_0_7_554`.

    Of an address only the host and port are used, as a password may be in any other part.
    """
    if not _ADDRESS.match(str(camera)):
        return f'camera_{camera}'
    try:
        address = urlsplit(str(camera))
    except ValueError:
        return 'stream'
    if '@' in address.path + address.query + address.fragment:
        return 'stream'  # A `/`, `?` or `#` in the password makes part of it look like the host.
    host = address.netloc.rpartition('@')[2]
    return '_'.join(['stream', *re.findall(r'[\w-]+', host)])


def live_frames(
    camera: int | str, step: int = 1
) -> Generator[tuple[Frame, np.ndarray], None, None]:
    """The newest frame each time, with its (H, W, 3) RGB pixels, until the camera stops.

    A frame's number counts the dropped ones too. Only every `step`th is offered. An address that
    gives a whole recording can't run ahead, so none of its frames is dropped.

    Raises:
        UserError: It gives no frame.
    """
    capture = _open(camera)
    is_recording = capture.get(cv2.CAP_PROP_FRAME_COUNT) > 0
    captured = _captured(capture, step, is_recording)
    has_given = False
    with closing(captured if is_recording else _newest(captured)) as frames:
        for frame, pixels in frames:
            has_given = True
            yield frame, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    if not has_given:
        raise UserError(
            f'{camera_name(camera)} gives no frames. Check that it is on and not in use, and '
            'check its number, or its address and password.'
        )


def _open(camera: int | str) -> cv2.VideoCapture:
    if not _ADDRESS.match(str(camera)):
        return cv2.VideoCapture(int(camera))
    limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _PATIENCE, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _PATIENCE]
    # OpenCV's other readers would print the address, with its password, when they fail.
    return cv2.VideoCapture(str(camera), cv2.CAP_FFMPEG, limits)


def _captured(
    capture: cv2.VideoCapture, step: int, is_recording: bool
) -> Generator[_Captured, None, None]:
    """Every `step`th frame. A recording has its own clock, and others are timed as they come."""
    rate = capture.get(cv2.CAP_PROP_FPS)
    duration = step / (rate if 0 < rate < 1000 else _USUAL_RATE)
    start = None
    try:
        for number in itertools.count():
            is_read, pixels = capture.read()
            if not is_read:
                return
            now = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 if is_recording else time.monotonic()
            if start is None:
                start = now
            if number % step == 0:
                yield Frame(number, now - start, duration), pixels
    finally:
        capture.release()


def _newest(frames: Generator[_Captured, None, None]) -> Generator[_Captured, None, None]:
    """A thread takes the frames as they come, and each replaces one that is still waiting."""
    waiting: list[_Captured] = []
    changed = threading.Condition()
    over = threading.Event()  # The frames have ended, or are no longer wanted.

    def take_all() -> None:
        try:
            for frame in frames:
                if over.is_set():
                    break
                with changed:
                    waiting[:] = [frame]
                    changed.notify()
        finally:
            frames.close()
            with changed:
                over.set()
                changed.notify()

    thread = threading.Thread(target=take_all, daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                while not waiting and not over.is_set():
                    changed.wait(0.2)  # On Windows, Ctrl-C does not end a wait.
                if not waiting:
                    return
                frame = waiting.pop()
            yield frame
    finally:
        over.set()
        thread.join(2)  # It lets the camera go after the frame that it is waiting for.
