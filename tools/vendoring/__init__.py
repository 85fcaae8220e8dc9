"""The parts of `vendor.py`. They use the standard library alone, so they run where nothing is installed."""


class Refusal(Exception):
    """Its text is all that the user needs to see."""
