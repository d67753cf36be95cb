"""Tensors in, tensors out: this package imports only torch and triton."""
