"""llama-cpp-python's `Llama`, as a layer over `Model`, its scheduler and `protocol`."""
