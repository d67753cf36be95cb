"""names.txt lists every module of release 0.1, with its public functions and classes."""

import importlib
from pathlib import Path

import pytest

ROWS = [line.split(':') for line in Path(__file__).with_name('names.txt').read_text().splitlines()]


@pytest.mark.parametrize(('path', 'names'), ROWS, ids=[path for path, _ in ROWS])
def test_a_released_module_still_has_its_names(path, names):
    if path.endswith('triton'):
        pytest.importorskip('triton')
    module = importlib.import_module(path)
    assert [name for name in names.split() if not hasattr(module, name)] == []
