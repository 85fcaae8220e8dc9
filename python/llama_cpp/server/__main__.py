"""llama-cpp-python starts its server so, with flags that are not ours."""

raise SystemExit("Run 'llama-cpp serve SOURCE'. Its --help lists the flags.")
