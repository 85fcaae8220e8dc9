"""Imports go down only, even those inside functions. One for a type alone may go up, as it calls nothing."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "python" / "llama_cpp"

# From the bottom up. A part may import from the lines above its own, and from itself.
LAYERS = """
    _native constants errors forking llama_types timings
    arguments gguf_names gpus lazy memory safe_files variant
    backends batch candidates completion fields pooling settings
    overrides
    gguf_file params
    description fingerprint fitting quantizing rope tokenizer
    grammar hyperparams reranking
    building placement reading sampling withholding
    architectures chat
    convert
    adapters graph sources
    network
    plan
    long_text scheduling
    loaded stream
    model
    context protocol
    benchmark compat functions jobs perplexity server
    llama_cache llama_cpp llama_grammar llama_speculative llama_tokenizer
    llama
    __init__
    cli
    __main__
"""
HEIGHTS = {part: height for height, line in enumerate(LAYERS.splitlines()) for part in line.split()}


def run_time_imports(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        node = ast.Module(node.orelse, [])
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not ast.unparse(node).split()[1].startswith("llama_cpp"), "imports must be relative"
    if isinstance(node, ast.ImportFrom) and node.level:
        yield node
    for child in ast.iter_child_nodes(node):
        yield from run_time_imports(child)


def imports():
    """For each module, the package's modules that it imports. All are named as in `chat.__init__`."""
    paths = [*PACKAGE.rglob("*.py"), PACKAGE / "_native.pyi"]
    modules = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in paths}
    found = {module: set() for module in modules}
    for module, path in modules.items():
        for node in run_time_imports(ast.parse(path.read_bytes())):
            base = module.split(".")[: -node.level] + (node.module.split(".") if node.module else [])
            for name in (alias.name for alias in node.names):
                tried = ([*base, name], [*base, name, "__init__"], base, [*base, "__init__"])
                found[module].add(next(each for each in map(".".join, tried) if each in modules))
    return found


def part_of(module):
    return module.partition(".")[0]


def test_every_part_has_a_layer():
    assert set(map(part_of, imports())) == HEIGHTS.keys()


def test_imports_go_down():
    upward = [
        f"{module} imports {target}"
        for module, targets in imports().items()
        for target in targets
        if part_of(target) != part_of(module) and HEIGHTS[part_of(target)] >= HEIGHTS[part_of(module)]
    ]
    assert not upward


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(imports()).prepare()
