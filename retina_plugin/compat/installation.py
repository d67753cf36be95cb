"""Fault: a broken OpenCV or mmcv install fails deep inside an import, with no hint of the fix."""

from importlib import metadata


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def check() -> None:
    """Raise an ImportError that gives the fix, if this environment can't run MMDetection."""
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        if 'libGL' not in str(error) and 'libg' not in str(error):
            raise
        raise ImportError(
            f'OpenCV needs system libraries that are missing ({error}). '
            'On Debian or Ubuntu: apt-get install libgl1 libglib2.0-0'
        ) from None

    full, lite = _version('mmcv'), _version('mmcv-lite')
    if full and lite and full != lite:
        raise ImportError(
            f'mmcv {full} and mmcv-lite {lite} are both installed, and one has overwritten the '
            'other. Run `pip uninstall -y mmcv mmcv-lite`, then install only one of them. To keep '
            'a compiled mmcv, install retina-plugin with `pip install --no-deps`.'
        )
