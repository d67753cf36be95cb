from contextlib import nullcontext

import pytest

from retina_plugin.ops.fast.paths import gpu_path


@pytest.fixture(params=['cpu path', 'gpu path'])
def either_path(request):
    """Runs a test twice, the second time with CPU tensors taking the GPU's path."""
    with gpu_path() if request.param == 'gpu path' else nullcontext():
        yield
