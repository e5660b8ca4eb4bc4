"""A pattern is a function that returns what it found, or gives up through `need`."""

from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class NoMatch(Exception):
    pass


def need(value: T | None) -> T:
    if not value:
        raise NoMatch
    return value


def first(candidates: Iterable[T | None]) -> T:
    return need(next((candidate for candidate in candidates if candidate is not None), None))


def attempt(pattern: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
    try:
        return pattern(*args, **kwargs)
    except NoMatch:
        return None
