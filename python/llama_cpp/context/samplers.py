"""The samplers of `Context`."""

from .base import ContextBase


class Samplers(ContextBase):
    pass
