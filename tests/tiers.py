"""Puts some of a test's cases in the slow tier."""

import functools

import pytest

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
slow_on_torch = pytest.mark.parametrize("backend", ["compiled", slow("torch")])
