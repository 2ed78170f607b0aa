"""Command-line pieces that the examples share."""

import argparse


def new_parser(doc: str) -> argparse.ArgumentParser:
    """A parser whose help shows the first line of `doc`, and each flag's default."""
    return argparse.ArgumentParser(
        description=doc.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )


def positive_int(text: str) -> int:
    """An `argparse` type for counts."""
    return _at_least(1, text)


def non_negative_int(text: str) -> int:
    """An `argparse` type for seeds and indices."""
    return _at_least(0, text)


def _at_least(low: int, text: str) -> int:
    if not text.isdecimal() or not low <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {low} to 2**31 - 1")
    return int(text)
