"""Keeps a pairwise cover of a file's cases in the default suite, and the rest as `exhaustive`.

In a file or a test that is marked `pairwise`, a case is a choice of a test and of a value for each
of its parameters. Any two such choices that go together in some case still do in a kept one. So
each test meets each layer, each test each backend, and each layer each backend.

`pairwise(most=n)` is for tests that are slow to compile. Each keeps only the `n` cases that add
the most new pairs, so that the tests of a file take different layers and backends.
"""

import collections
import itertools
import random

import pytest


def pairs_of(item):
    values = item.callspec.params.items() if hasattr(item, "callspec") else ()
    choices = [item.originalname, *sorted(f"{name}={value!r}" for name, value in values)]
    return {*choices, *itertools.combinations(choices, 2)}


def cover(items):
    """Few of the items that have all their pairs, within each test's limit. It is greedy."""
    pairs = {item: pairs_of(item) for item in random.Random(0).sample(items, len(items))}
    missing, counts = set().union(*pairs.values()), collections.Counter()

    def gain(item):
        most = item.get_closest_marker("pairwise").kwargs.get("most", len(items))
        return len(pairs[item] & missing) * (counts[item.originalname] < most)

    while gain(best := max(pairs, key=gain)):
        missing -= pairs[best]
        counts[best.originalname] += 1
        yield best


def mark_the_rest(items):
    marked = [
        item
        for item in items
        if item.get_closest_marker("pairwise") and not item.get_closest_marker("exhaustive")
    ]
    for _, group in itertools.groupby(marked, lambda item: item.path):
        group = list(group)
        for item in set(group) - set(cover(group)):
            item.add_marker(pytest.mark.exhaustive)
