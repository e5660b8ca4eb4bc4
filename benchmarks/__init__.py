"""Measures jaxnorm beside the copy limit and its peers. docs/speed.md has the method."""
