"""The 8 x 8 handwritten digits that scikit-learn bundles (Alpaydin and Kaynak 1998)."""

from typing import NamedTuple

import numpy as np


class Digits(NamedTuple):
    images: np.ndarray  # (n, 8, 8, 1), between 0 and 1
    labels: np.ndarray


def load_digits() -> tuple[Digits, Digits]:
    """A fixed random split: 1,437 examples for training and 360 for testing."""
    from sklearn import datasets  # slow to import, and --help does not need it

    pixels, labels = datasets.load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    test, training = np.split(np.random.default_rng(0).permutation(len(labels)), [360])
    return Digits(images[training], labels[training]), Digits(images[test], labels[test])
