"""What a model learns from: labels, images, samples and the demo."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=['demo'])
