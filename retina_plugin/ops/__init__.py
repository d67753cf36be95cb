"""Tensors in, tensors out: this package imports only torch, torchvision and triton."""
