"""Digests the user's own code: the modules that the entrypoint imports, at once or inside any function.

Installed libraries, and files that merely lie beside the code, are no part of it. Nor are comments,
docstrings and layout.
"""

import ast
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autostage.runtime.user_code.frames import is_installed, is_user_file

_MAX_UNLOADED_MODULES = 500
"""How many modules that are not loaded yet are read. A checkout of a large library could have any number."""
_NOT_USER_MODULES = ("autostage", "__main__", "__mp_main__", "sitecustomize", "_remote_module_non_scriptable")
"""Modules that never count as the user's code. torch generates the last one."""


def module_digests(entrypoint: str) -> dict[str, str]:
    """Returns a digest of each of the user's modules, by name. Call it after the entrypoint has run."""
    first = entrypoint.partition(":")[0]
    package = first.partition(".")[0]  # It is the user's even if it is installed in the image.

    def is_own(name: str, file: str) -> bool:
        top = name.partition(".")[0]
        return (
            top not in _NOT_USER_MODULES and is_user_file(file) and (top == package or not is_installed(file))
        )

    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_own(name, file) and Path(file).is_file():
            files[name] = Path(file)
    digests, waiting, seen, most = {}, sorted(files), set(sys.modules), len(files) + _MAX_UNLOADED_MODULES
    for name in waiting:
        source = files[name].read_bytes()
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            continue  # It cannot be imported, so it plays no part.
        imports: list[ast.Import | ast.ImportFrom] = []
        digests[name] = hashlib.sha256(repr(_outline(tree, imports)).encode()).hexdigest()[:16]
        inside = name if files[name].name == "__init__.py" else name.rpartition(".")[0]
        for imported in sorted({found for node in imports for found in _names(node, inside)} - seen):
            seen.add(imported)
            if len(files) < most and (path := _source_of(imported)) and is_own(imported, str(path)):
                files[imported] = path
                waiting.append(imported)
    return digests


def _outline(node: Any, imports: list[ast.Import | ast.ImportFrom]) -> Any:
    """Returns the syntax tree as plain values, and collects its imports.

    Unlike `ast.dump`, the result is the same in every version of Python.
    """
    if isinstance(node, list):
        return [_outline(item, imports) for item in node if not _is_inert(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Import | ast.ImportFrom):
        imports.append(node)
    fields = [(name, _outline(value, imports)) for name, value in ast.iter_fields(node) if name != "ctx"]
    return type(node).__name__, [field for field in fields if field[1] not in (None, [])]


def _is_inert(node: Any) -> bool:
    """Whether the node is a docstring, or runs only when the module is a script."""
    if isinstance(node, ast.If) and not node.orelse and isinstance(node.test, ast.Compare):
        return ast.unparse(node.test) == "__name__ == '__main__'"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _names(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    """Every module that the statement may import, with its packages."""
    base: list[str] = []
    if isinstance(node, ast.ImportFrom):
        parts = package.split(".")
        base = parts[: len(parts) - node.level + 1] if node.level else []
        base += node.module.split(".") if node.module else []
    for alias in node.names:
        parts = [*base, *alias.name.split(".")]
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _source_of(name: str) -> Path | None:
    """Finds a module's source file without importing anything."""
    top, *rest = name.split(".")
    if top in sys.modules:
        bases = [
            Path(folder, *rest) for folder in getattr(sys.modules[top], "__dict__", {}).get("__path__", ())
        ]
    else:
        bases = [Path(folder, top, *rest).absolute() for folder in sys.path]
    files = (file for base in bases for file in (base / "__init__.py", base.with_name(f"{base.name}.py")))
    return next(filter(Path.is_file, files), None)
