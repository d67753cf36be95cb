"""What a model trains on: the datasets, augmentation and windows."""
