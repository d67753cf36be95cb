import errno

import pytest

from retina_plugin.errors import UserError, as_user_errors


@pytest.mark.parametrize(
    ('error', 'message'),
    [
        (OSError(errno.ENOSPC, 'No space left on device'), 'The disk is full. '),
        (OSError(errno.EDQUOT, 'Disk quota exceeded', 'a.json'), 'disk is full, so a.json'),
        (MemoryError(), 'ran out of memory'),
    ],
)
def test_a_full_disk_or_memory_gets_a_message(error, message):
    with pytest.raises(UserError, match=message), as_user_errors():
        raise error
