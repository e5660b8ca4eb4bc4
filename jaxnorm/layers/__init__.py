"""Drop-in layers: import `jaxnorm.layers.linen`, `.nnx`, `.haiku` or `.equinox`.

Each needs its framework, so none is imported here. The names in their `__all__` are public.
"""
