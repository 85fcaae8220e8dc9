"""Runs the requests of all of a model's callers on one shared context."""

from .generation import Generation
from .reading import Reader
from .request import Evaluation
from .scheduler import Scheduler

__all__ = ["Evaluation", "Generation", "Reader", "Scheduler"]
