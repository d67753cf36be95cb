"""Noticing, on a CPU, whatever would make the host wait for a GPU."""

import sys
import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_UNSEEN = ('tolist', 'numpy')  # These read a CPU's memory with no operation.
_ON_HOST = '_copy_on_host'  # Its tensors come from the loader, and have not been on a GPU.


def _where():
    frames = [frame for frame in traceback.extract_stack()[:-2] if '/torch/' not in frame.filename]
    return f'{frames[-1].filename}:{frames[-1].lineno}'


class _Watch(TorchDispatchMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        if name.rstrip('_') in ('index', 'index_put'):
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        if waits:
            self.found.append(f'{name} at {_where()}')
        return func(*args, **kwargs or {})


@contextmanager
def reads():
    """Gives a list of each read of a value, and of each operation whose shape depends on values."""
    found = []

    def noted(name, real):
        def method(*args, **kwargs):
            if sys._getframe(1).f_code.co_name != _ON_HOST:
                found.append(f'{name} at {_where()}')
            return real(*args, **kwargs)

        return method

    methods = {name: noted(name, getattr(torch.Tensor, name)) for name in _UNSEEN}
    with mock.patch.multiple(torch.Tensor, **methods), _Watch(found):
        yield found
