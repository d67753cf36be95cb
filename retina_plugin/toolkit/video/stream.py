"""An open video's frames and times, through dropped frames, damage and joined recordings."""

import itertools
import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_RESTARTS = 0x200  # FFmpeg's flag for a format, such as MPEG-TS, whose clock may start again.
_LEAP = 10  # Seconds. In such a format, a longer gap is a new clock, as in FFmpeg.

_Stamped = tuple[int | None, Any]  # When a frame is shown, in the stream's units, and it or None.


def timed_frames(container: Any, stream: Any, rate: float) -> Iterator[tuple[float, Any]]:
    """Seconds since the first frame, and the frame, or None if it is damaged or builds on damage.

    Raises:
        EOFError: The file is cut short, where FFmpeg would end without a word.
    """
    decoder = _Decoder(container, stream, rate)
    origin, shown, due = None, 0.0, 0.0
    for stamp, frame in decoder:
        time = due
        if stamp is not None:
            clock = float(stamp * stream.time_base)
            origin = clock - due if origin is None else origin
            if frame is not None:  # Damaged ones come in the order of decoding.
                # In other formats a small step back is a careless muxer's, and stamps catch up.
                low, high = (shown, due + _LEAP) if decoder.restarts else (shown - 1, math.inf)
                if not low + 1e-6 < clock - origin < high:
                    origin = clock - due
                time = shown = max(clock - origin, shown)
        due = time + 1 / rate
        yield time, frame


class _Decoder:
    """Gives frames as they are shown. After damage, it starts again at the next keyframe."""

    def __init__(self, container: Any, stream: Any, rate: float) -> None:
        from av import FFmpegError

        self._container, self._stream, self._rate = container, stream, rate
        self._error, self.restarts = FFmpegError, bool(container.format.flags & _RESTARTS)
        self._avi = container.format.name == 'avi'
        self._slots: deque[int] = deque()  # In an AVI file, of the frames that are being decoded.
        self._start, self._end, self._count = 0.0, 0.0, 0  # Of what has been read.

    def __iter__(self) -> Iterator[_Stamped]:
        lost, restart = False, None
        for packet, broken in self._packets():
            if lost and packet.is_keyframe:
                lost, restart = False, self._stamp(packet)
            # What is shown just before a keyframe may be stored after it, and builds on the past.
            stamp = self._stamp(packet)
            leading = restart is not None and stamp is not None and stamp < restart
            restart = restart if leading or stamp == restart else None
            if lost or leading:
                yield stamp, None
                continue
            for stamp, frame in self._decode(packet, broken):
                lost = lost or frame is None
                yield stamp, None if lost else frame
        self._require_its_length()
        yield from map(self._stamped, self._stream.decode(None))

    def _decode(self, packet: Any, broken: bool) -> list[_Stamped]:
        """The frames that a packet completes. After damage, also all that the decoder holds."""
        at, done = self._stamp(packet), []
        if self._avi:
            self._slots.append(packet.dts)
        try:
            done = [] if broken else list(map(self._stamped, packet.decode()))
        except self._error:
            broken = True
        if broken and self._slots:
            self._slots.pop()
        if broken or any(frame is None for _, frame in done):
            with suppress(self._error):
                done += map(self._stamped, self._stream.decode(None))
            self._stream.codec_context.flush_buffers()
            self._slots.clear()
        if broken:
            before = sum(at is None or stamp is None or stamp < at for stamp, _ in done)
            done.insert(before, (at, None))
        return done

    def _stamp(self, packet: Any) -> int | None:
        return packet.dts if self._avi else packet.pts

    def _stamped(self, frame: Any) -> _Stamped:
        stamp = frame.pts
        if self._avi:  # It has no stamps, but a slot for each frame, which is empty if dropped.
            take = (
                self._slots.popleft if self._stream.codec_context.has_b_frames else self._slots.pop
            )
            stamp = take() if self._slots else None
        return stamp, None if frame.is_corrupt else frame

    def _packets(self) -> Iterator[tuple[Any, bool]]:
        """Each packet that a player would show, and whether part of it is missing."""
        packets = self._demuxed()
        ahead, started = deque(itertools.islice(packets, 2)), False
        while ahead:
            packet = ahead.popleft()
            ahead.extend(itertools.islice(packets, 1))
            # Where recordings are joined, FFmpeg takes the packets' new numbering for a loss.
            join = self.restarts and any(one.is_keyframe for one in ahead)
            broken = packet.is_corrupt and not join
            if not (started or packet.is_keyframe):
                # A recording may begin between keyframes. A garbled keyframe can look like that.
                if self.restarts or all(frame for _, frame in self._decode(packet, broken)):
                    self._stream.codec_context.flush_buffers()
                    self._slots.clear()
                    continue
                broken = True
            started = True
            yield packet, broken

    def _demuxed(self) -> Iterator[Any]:
        for packet in self._container.demux():  # Sound too, as it may rightly outlast the pictures.
            if (at := self._stamp(packet)) is not None:
                self._start = min(self._start, float(at * packet.time_base))  # It may be before 0.
                self._end = max(self._end, float((at + (packet.duration or 0)) * packet.time_base))
            if packet.stream is self._stream and packet.size:
                self._count += 1
                yield packet

    def _require_its_length(self) -> None:
        container, frames = self._container, self._stream.frames
        # A file with an index counts its length from the start that it states.
        start = (container.start_time or 0) / 1e6 if frames else self._start
        stated = (container.duration or 0) / 1e6
        short = self._count != frames and self._end - start < stated - max(2 / self._rate, 0.1)
        if short and self._avi:  # So is one whose last frames were dropped, but it has its bytes.
            with open(container.name, 'rb') as file:
                short = int.from_bytes(file.read(8)[4:], 'little') + 8 != file.seek(0, os.SEEK_END)
        if short and not self.restarts:
            raise EOFError(f'it should last {stated:.2f} s')
