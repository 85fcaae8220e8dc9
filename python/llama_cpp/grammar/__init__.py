"""Constrained output: what a text may be, and so which tokens may come next."""

from .base import Grammar
from .elements import GrammarElement
from .matcher import Matcher

__all__ = ["Grammar", "GrammarElement", "Matcher"]
