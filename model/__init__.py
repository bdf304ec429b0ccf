"""The decoder and its parametrization: tensors in, tensors out."""
