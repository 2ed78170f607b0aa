"""`fuse` finds every norm of models that were written elsewhere, and keeps their results."""

import sys
from pathlib import Path

from their_models import MODELS, X

sys.path.append(str(Path(__file__).parents[1] / "fuse"))
from fuse_support import assert_agrees

for name, (build, norms) in MODELS.items():
    print("==", name)
    assert assert_agrees(build, X) == norms
