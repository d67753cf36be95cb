import json
import platform
import subprocess
import sys

import pytest

# In a process of its own, where no earlier test has left room that the block could go in.
RESIDENT_MB = """
import json, resource
from retina_plugin.compat.large_blocks import keeping_freed_memory

def resident():
    with open('/proc/self/statm') as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 1e6

def after_a_block():
    block = b'x' * 100_000_000
    del block
    return resident() - at_start

at_start = resident()
grown = dict(before=after_a_block())
try:
    with keeping_freed_memory():
        grown.update(first=after_a_block(), second=after_a_block())
        raise KeyboardInterrupt
except KeyboardInterrupt:
    grown.update(on_leaving=resident() - at_start, afterwards=after_a_block())
print(json.dumps(grown))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != 'glibc', reason='Other allocators are left alone.')
def test_a_freed_block_is_used_again_and_is_given_back_at_the_end():
    grown = json.loads(subprocess.check_output([sys.executable, '-c', RESIDENT_MB]))
    expected = dict(before=0, first=100, second=100, on_leaving=0, afterwards=0)
    assert grown == pytest.approx(expected, abs=10)
