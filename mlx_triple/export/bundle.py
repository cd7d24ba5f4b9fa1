"""The model's source as one Python file: mlx-lm downloads and copies `*.py`, and no other kind of code."""

import ast
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.util import resolve_name
from pathlib import Path

from ..models.config import MIXERS

PACKAGE = "mlx_triple"
ENTRY = "mlx_lm_model.py"
KERNELS = "metal_kernels"
# The package's own `__init__` would bring training with it.
INIT = "from .support import blas\n\nblas.preload()\n"
HEADING = '"""An mlx-triple model for mlx-lm. `mlx-triple export` copied SOURCES from the package."""\n'

# Each version of the sources gets a name of its own, so that none meets another, or the installed package.
LOADER = """
if NAME not in sys.modules:
    folder = tempfile.TemporaryDirectory(prefix=NAME)
    for name, text in SOURCES.items():
        file = Path(folder.name, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.replace("mlx_triple.", NAME + "."), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(NAME, Path(folder.name, "__init__.py"))
    package = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    package.folder = folder  # kernels are read when first used, so it lasts as long as the process
    spec.loader.exec_module(package)

entry = importlib.import_module(NAME + ".mlx_lm_model")
Model, ModelArgs = entry.Model, entry.ModelArgs
"""


def model_file() -> str:
    entries = "".join(f"    {name!r}: {_literal(text)},\n" for name, text in sorted(sources().items()))
    name = f"{PACKAGE}_{hashlib.sha256(entries.encode()).hexdigest()[:12]}"
    imports = "import importlib.util\nimport sys\nimport tempfile\nfrom pathlib import Path\n"
    return f"{HEADING}\n{imports}\nNAME = {name!r}\nSOURCES = {{\n{entries}}}\n{LOADER}"


def is_bundle(file: Path) -> bool:
    return file.read_bytes().startswith(HEADING.encode())


def sources() -> dict[str, str]:
    """By path in the package: the kernels, mlx-lm's entry and every module that it can come to import."""
    root = Path(__file__).parents[1]
    kernels = [file for file in resources.files(f"{PACKAGE}.{KERNELS}").iterdir() if file.is_file()]
    found = {f"{KERNELS}/{file.name}": file.read_text("utf-8") for file in kernels if file.name[0] != "."}
    found["__init__.py"], waiting = INIT, [ENTRY, "support/__init__.py", "support/blas.py"]
    # A mixer with a file of its own is imported by name.
    waiting += [f"models/{mixer}.py" for mixer in MIXERS]
    while waiting:
        if (path := waiting.pop()) in found or not (root / path).is_file():
            continue
        found[path] = (root / path).read_text(encoding="utf-8")
        for module in _imports(ast.parse(found[path]), ".".join([PACKAGE, *Path(path).parent.parts])):
            top, *parts = module.split(".")
            for end in range(1, len(parts) + 1) if top == PACKAGE else ():
                waiting += ["/".join(parts[:end]) + ending for ending in (".py", "/__init__.py")]
    return found


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    """The dotted names that a module imports, late ones included, but not those for the type checker."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, package)


def _literal(text: str) -> str:
    """Readable, since people are asked to trust it."""
    return f"r'''{text}'''" if "'''" not in text and (not text or text.endswith("\n")) else repr(text)
