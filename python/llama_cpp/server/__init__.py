"""An OpenAI-compatible server. `create_app` is public, and needs the extra `server`."""

from importlib.util import find_spec

from ..errors import MissingExtraError

for _name in ("fastapi", "prometheus_client", "uvicorn"):
    if find_spec(_name) is None:
        raise MissingExtraError(
            f"The server needs {_name}. In a clone, run: pip install '.[server]'. "
            "With a wheel, ask for its extra 'server'."
        )

from .app import create_app  # noqa: E402

__all__ = ["create_app"]
