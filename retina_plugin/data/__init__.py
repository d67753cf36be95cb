"""Reading data sets: one reader per format, one record type, checks, and one dataset."""

from retina_plugin.data import augment, images, tiled
from retina_plugin.data.checks import preflight
from retina_plugin.data.dataset import RetinaDataset
from retina_plugin.data.findings import Finding, Severity
from retina_plugin.data.loading import DataSet, load_data
from retina_plugin.data.records import Split

__all__ = [
    'DataSet',
    'Finding',
    'RetinaDataset',
    'Severity',
    'Split',
    'augment',
    'images',
    'load_data',
    'preflight',
    'tiled',
]
