"""Fault: a broken OpenCV or mmcv install fails deep inside an import, with no hint of the fix.

pip lets two distributions own one folder, and the later one then overwrites the other's files.
"""

from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

_OPENMMLAB = {
    'mmcv': ('onedl-mmcv', 'mmcv', 'mmcv-full', 'mmcv-lite'),
    'mmdet': ('onedl-mmdetection', 'mmdet'),
    'mmengine': ('onedl-mmengine', 'mmengine', 'mmengine-lite'),
}
_OPENCV = ('contrib-python', 'contrib-python-headless', 'python-headless', 'python')
# Who may own each folder. We bring the later names, so the earlier are the user's own choice.
_OWNERS = _OPENMMLAB | {
    'cv2': tuple(f'opencv-{kind}' for kind in _OPENCV),
    'onnxruntime': tuple(f'onnxruntime{end}' for end in ('-gpu', '-directml', '-openvino', '')),
}
DISTRIBUTIONS = [name for names in _OWNERS.values() for name in names]


class BrokenInstallation(ImportError):
    """This environment can't run MMDetection. The message gives the fix."""


class Clash(NamedTuple):
    """A folder, and the version of each distribution that was installed into it."""

    folder: str
    versions: dict[str, str]


def clashes() -> Iterator[Clash]:
    """The folders of our libraries that have more than one owner."""
    for folder, names in _OWNERS.items():
        by_site: dict[str, dict[str, metadata.Distribution]] = defaultdict(dict)
        for name in names:
            for owner in metadata.distributions(name=name):
                by_site[str(owner.locate_file(''))][name] = owner
        for owners in by_site.values():
            if len(owners) > 1:  # Reading a version is slow, and every command waits for this.
                yield Clash(folder, {name: owner.version for name, owner in owners.items()})


def advice(found: list[Clash]) -> str:
    """What is wrong and the commands that mend it, or '' if nothing was found."""
    if not found:
        return ''
    lines = [
        ' and '.join(map(' '.join, versions.items()))
        + f' are installed in one folder, {folder}, so one has overwritten the other.'
        for folder, versions in found
    ]
    every = ' '.join(name for clash in found for name in clash.versions)
    kept = ' '.join('=='.join(next(iter(clash.versions.items()))) for clash in found)
    lines += [
        'Removing one would take the files of both. Remove both, and install the one that you '
        'want from where you first got it, such as:',
        f'  pip uninstall -y {every}',
        f'  pip install {kept}',
    ]
    if any(clash.folder in _OPENMMLAB for clash in found):
        lines.append('Then install retina-plugin with `python tools/install.py`, not with pip.')
    return '\n'.join(lines)


def check() -> None:
    """Raise BrokenInstallation if this environment can't run MMDetection."""
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        if 'libGL' not in str(error) and 'libg' not in str(error):
            raise
        raise BrokenInstallation(
            f'OpenCV needs system libraries that are missing ({error}). '
            'On Debian or Ubuntu: apt-get install libgl1 libglib2.0-0'
        ) from None

    # Two builds of one release have the same Python files.
    found = [clash for clash in clashes() if clash.folder in _OPENMMLAB]
    if any(len(set(clash.versions.values())) > 1 for clash in found):
        raise BrokenInstallation(advice(found))
