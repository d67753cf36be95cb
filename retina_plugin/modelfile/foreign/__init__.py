"""RetinaNets that torchvision, DeepForest or MMDetection trained."""

from retina_plugin.modelfile.foreign.importing import Imported, import_weights, open_weights

__all__ = ['Imported', 'import_weights', 'open_weights']
