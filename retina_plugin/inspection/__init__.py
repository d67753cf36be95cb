"""Looking a data set over before training: counts, faults, and how well the anchors fit it."""

from retina_plugin.inspection.checking import check
from retina_plugin.inspection.checkup import Checkup, check_data

__all__ = ['Checkup', 'check', 'check_data']
