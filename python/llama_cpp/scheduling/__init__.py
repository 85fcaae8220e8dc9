"""Runs the requests of all of a model's callers on one shared context."""

from ..reading import Reader
from .generation import Generation
from .request import Evaluation
from .scheduler import Scheduler

__all__ = ["Evaluation", "Generation", "Reader", "Scheduler"]
