"""What a config's own files say, as opposed to what it inherits from MMDetection's."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import mmdet
from mmengine import Config

_STOCK_FOLDER = Path(mmdet.__file__).resolve().parent
_STAGES = ('train', 'val', 'test')
_PATH_LINE = re.compile(r'^(.+\.(?:py|json|ya?ml))\n', re.MULTILINE)


def mentions(cfg: Config, word: str, stage: str) -> bool:
    """Whether a file that is not MMDetection's has this word, other than for another stage.

    Once loaded, a value that the user wrote can't be told from an equal one that was inherited.
    """
    other_stages = tuple(f'{name}_' for name in _STAGES if name != stage)
    for text in _own_texts(cfg):
        code = re.sub(r'#.*', '', text)
        for statement in re.split(r'\n(?=\w)', code):
            names = re.findall(r'\w+', statement.partition('=')[0])
            is_for_others = names and all(name.startswith(other_stages) for name in names)
            if not is_for_others and re.search(rf'\b{re.escape(word)}\b', statement):
                return True
    return False


def _own_texts(cfg: Config) -> Iterator[str]:
    """MMEngine keeps the text of each file that it read, under a line with the file's path."""
    source = cfg.filename or ''
    for piece in _PATH_LINE.split(cfg.text):
        if '\n' not in piece and os.path.isfile(piece):
            source = piece
        elif not Path(source).resolve().is_relative_to(_STOCK_FOLDER):
            yield piece
