"""Command-line helpers that the examples share."""

import argparse
import math


def new_parser(description):
    formatter = argparse.ArgumentDefaultsHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def positive(kind):
    """Return an argparse type for a finite int or float above 0."""

    def convert(text):
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and above 0, got {text}")
        return value

    convert.__name__ = kind.__name__  # argparse names it in its own message
    return convert
