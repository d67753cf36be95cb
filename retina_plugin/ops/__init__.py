"""Tensors in, tensors out: this package imports only torch, triton and `retina_plugin.errors`.

In shapes, B counts images, N anchors, M an image's boxes, C classes or channels, and A the anchors
of one cell.
"""
