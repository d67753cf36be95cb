"""What a command sets up in MMDetection, and puts back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine import MMLogger

from retina_plugin.compat import ssd_head
from retina_plugin.compat.process_state import kept_state
from retina_plugin.engine.console import shorten_console


@contextmanager
def mmdetection_session() -> Iterator[None]:
    """Within the block the console is short. After it, the process is as it was found."""
    ssd_head.install()
    with kept_state():
        shorten_console(MMLogger.get_instance('retina_plugin'))
        yield
