"""Image files as pixels: decoders, rasters, and how a model reads them."""
