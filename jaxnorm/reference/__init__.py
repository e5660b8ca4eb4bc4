"""Each operation in plain JAX: the fallback, and the source of tangents and higher derivatives.

A definition is called as `definition(rows, options, **operands)`, with operands of one rank. It
returns its results by name, in the arithmetic's type. It leaves a parameter's gradient at full
size: the caller sums it.
"""
