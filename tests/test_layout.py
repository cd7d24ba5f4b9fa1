import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "mlx_triple"


def _imported(file):
    """The top-level parts of the package that a file imports, late and type-only imports included."""
    package = ".".join(file.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("mlx_triple."))


def test_imports_between_packages_point_one_way():
    graph = {}
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        graph.setdefault(part, set()).update(set(_imported(file)) - {part})
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a cycle, and names it
    assert order.index("ops") < order.index("models") < order.index("training")


def test_there_are_ten_loose_modules_at_most():
    assert len(list(PACKAGE.glob("*.py"))) <= 10
