"""Random norms are fused, and no random fault in one is fused away."""

from collections import Counter

import pytest
from random_programs import outcome


@pytest.mark.pairwise(most=1)
@pytest.mark.parametrize("first", [0, 30])
def test_random_programs(first, x64):
    counts = Counter(map(outcome, range(first, first + 30)))
    assert counts["whole", "wrong"] == counts["spoiled", "wrong"] == 0
    assert counts["whole", "fused"] >= 13 and counts["spoiled", "kept"] >= 3
