"""OpenAI's API from Ray Serve replicas, with a model in each. In this folder, run:

serve run ray_serve:build model=HuggingFaceTB/SmolLM2-135M-Instruct replicas=2 threads=4
"""

import os
from pathlib import Path

from fastapi import FastAPI
from ray import serve

from llama_cpp import Model
from llama_cpp.server import create_app


def build(args: dict[str, str]) -> serve.Application:
    """`model` is a hub id, or a path on all nodes. `threads`, `gpus` and `parallel` are for one replica."""
    source = args["model"]
    n_threads, n_gpus = int(args.get("threads", 1)), float(args.get("gpus", 0))
    n_parallel = int(args.get("parallel", 64))

    def open_app() -> FastAPI:
        """Each replica calls this, so no model is ever sent between processes."""
        model = Model(source, n_threads=n_threads, n_gpu_layers=None if n_gpus else 0, n_seq_max=n_parallel)
        name, api_key = Path(source).name.removesuffix(".gguf"), os.environ.get("LLAMA_CPP_API_KEY")
        return create_app(model, name=name, api_key=api_key, max_queue=2 * n_parallel)

    deployment = serve.deployment(
        name="llama_cpp",
        num_replicas=int(args.get("replicas", 2)),
        ray_actor_options={"num_cpus": n_threads, "num_gpus": n_gpus},
        # Ray's default, 5, would leave the batch nearly empty. More would wait in a full replica.
        max_ongoing_requests=n_parallel,
        max_queued_requests=4 * n_parallel,  # beyond these, a proxy answers 503
        graceful_shutdown_timeout_s=300,  # a long reply may end before its replica does
    )(serve.ingress(open_app)())
    return deployment.bind()
