"""Batch jobs: a file of requests in, and a file of results out, here or on a Ray cluster."""

from .job import Job, Summary
from .worker import LocalPool, Pool, Worker

__all__ = ["Job", "LocalPool", "Pool", "Summary", "Worker"]
