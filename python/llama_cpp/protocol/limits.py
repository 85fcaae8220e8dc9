"""The most that one request may ask for. docs/limits.md states each."""

MAX_BODY_BYTES = 8 << 20  # these two are the server's defaults
MAX_QUEUE = 256

MAX_ITEMS = 2048  # texts to embed, or prompts times n
MAX_N = 128
MAX_PROMPT_TOKENS = 1 << 21  # over all choices; one that is scored counts again for each alternative
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
