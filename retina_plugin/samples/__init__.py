"""What a model trains on: the datasets, augmentation and windows. Importing registers them."""

from retina_plugin.samples import augment, dataset, rare_classes, tiled, transforms

__all__ = ['augment', 'dataset', 'rare_classes', 'tiled', 'transforms']
