"""Chooses the cases of each test that `make test` runs. The others are marked `exhaustive`."""

import collections

from cases import FAMILIES
from harness import F16, F64

_BACKEND_FIXTURES = ("backend", "kernels")


def _is_optional(item, name, value):
    """The tests of the engines take every type, so the others need only the common two."""
    if name == "dtype":
        return item.path.stem != "test_engines" and (value is F16 or value is F64)
    return name == "seed" and value > 1


def _features(item):
    """What a case covers. Values are told apart by identity, as many have no hash."""
    parameters = item.callspec.params
    features = {(item.originalname,)} | {
        (name, id(value))
        for name, value in parameters.items()
        if not _is_optional(item, name, value)
    }
    case = parameters.get("case")
    if item.path.parent.name == "transforms" and any(case is family for family in FAMILIES):
        features |= {(case.name, *feature) for feature in features}
    return features


def _surplus(items):
    """What is left when few cases have been taken that cover every feature, evenly."""
    left = {item: _features(item) for item in items}
    uses = collections.Counter()

    def merit(item):
        counts = [uses[feature] for feature in left[item]]
        return counts.count(0), -sum(counts)

    while left and merit(best := max(left, key=merit))[0]:
        uses.update(left.pop(best))
    return left


def outside_the_sample(items):
    """On each back end, the sample has every test with each value of each parameter.

    It leaves out some types and seeds, and has each transformation with each family of kernels.
    """
    groups = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            backends = (str(item.callspec.params.get(name)) for name in _BACKEND_FIXTURES)
            groups[item.path, item.originalname, *backends].append(item)
    return [item for group in groups.values() for item in _surplus(group)]
