"""Keeps a pairwise cover of a file's cases in the default suite, and the rest as `exhaustive`.

In a file or a test that is marked `pairwise`, a case is a choice of a test and of a value for each
of its parameters. Any two such choices that go together in some case still do in a kept one. So
each test meets each layer, each test each backend, and each layer each backend.
"""

import itertools

import pytest


def pairs_of(item):
    values = item.callspec.params.items() if hasattr(item, "callspec") else ()
    choices = [item.originalname, *sorted(f"{name}={value!r}" for name, value in values)]
    return {choices[0], *itertools.combinations(choices, 2)}


def cover(cases):
    """The indices of few of the sets `cases` that have the same union. It is greedy."""
    missing, kept = set().union(*cases), set()
    while missing:
        best = max(range(len(cases)), key=lambda i: len(cases[i] & missing))
        missing -= cases[best]
        kept.add(best)
    return kept


def mark_the_rest(items):
    marked = [
        item
        for item in items
        if item.get_closest_marker("pairwise") and not item.get_closest_marker("exhaustive")
    ]
    for _, group in itertools.groupby(marked, lambda item: item.path):
        group = list(group)
        kept = cover([pairs_of(item) for item in group])
        for i in set(range(len(group))) - kept:
            group[i].add_marker(pytest.mark.exhaustive)
