"""Drafts a job for a Python file. It reads the source and runs none of it, which could start a training."""

import ast
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from autostage.api.errors import UserError
from autostage.cli.scaffolding.draft import Draft, Entry

_MAKERS = {"Training", "sft", "dpo", "causal_lm"}
"""What autostage has that returns a `Training`."""
_TAKEN = {*sys.stdlib_module_names, "autostage", "torch", "numpy", "transformers"} - {"test"}
_UNKNOWN = object()
_SCRIPT_SETTINGS: dict[str, dict[str, Any]] = {
    "from_trainer": {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "max_steps": -1,
        "num_train_epochs": 3,
    },
    "from_lightning": {
        "batch_size": _UNKNOWN,
        "accumulate_grad_batches": 1,
        "max_steps": -1,
        "max_epochs": -1,
    },
}
"""The names and defaults of the batch size, the passes in a step, the steps and the epochs."""


def import_root(path: Path) -> Path:
    """Returns the folder from which the file is imported: its own, or that above its package."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def draft_for_source(path: Path, function_name: str | None, given: dict[str, Any]) -> Draft:
    """`path` is absolute, and `given` has the values of `--param`."""
    root, tree = import_root(path), _parse(path)
    parts = path.relative_to(root).with_suffix("").parts
    if not all(part.isascii() and part.isidentifier() for part in parts) or parts[0] in _TAKEN:
        raise UserError(
            f"{path} cannot be imported as {'.'.join(parts)!r}; name it with letters, digits and "
            "underscores, and unlike a module of Python or of a library, as in train.py"
        )
    function = _entrypoint(path, tree, function_name)
    params = list(_params(function, given))
    defaults = {param.name: param.value for param in params} | given
    name = parts[-1] if function.name in ("job", "main") else f"{parts[-1]}-{function.name}"
    draft = Draft(name, f"{'.'.join(parts)}:{function.name}", params, [], _local_imports(root, parts[0]))
    draft.training = _training(tree, defaults, draft.notes)
    return draft


def _parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid Python: {error}".replace("<unknown>, ", "")) from None


def _names(tree: ast.AST) -> set[str]:
    """Returns the names and attributes that the code uses."""
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(tree)}


def _entrypoint(path: Path, tree: ast.Module, name: str | None) -> ast.FunctionDef:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if name in functions:
        return functions[name]
    if name:
        raise UserError(f"{path} has no function {name!r}; it defines {', '.join(functions) or 'none':.300}")
    makers = _MAKERS - functions.keys()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("autostage"):
            makers |= {alias.asname or alias.name for alias in node.names if alias.name in _MAKERS}
    uses = {key: _names(function) - {key} for key, function in functions.items() if _returns(function)}
    found = set[str]()
    while more := {key for key, names in uses.items() if names & (makers | found)} - found:
        found |= more
    # Of a helper and the function that calls it, the caller is meant.
    outermost = [key for key in functions if key in found and not any(key in uses[other] for other in found)]
    if len(public := [key for key in outermost if not key.startswith("_")] or outermost) == 1:
        return functions[public[0]]
    if public:
        raise UserError(
            f"{path} has several jobs; choose one, as in {path.name}:{public[0]}: {', '.join(public)}"
        )
    raise UserError(
        f"{path} has no function that returns an autostage.runtime.Training; add one, which may return "
        f"Training.from_trainer(trainer) or Training.from_lightning(...), or name it as in {path.name}:job"
    )


def _returns(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))


def _literal(node: ast.expr | None) -> Any:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node) if node else _UNKNOWN
    return _UNKNOWN


def _params(function: ast.FunctionDef, given: Collection[str]) -> Iterator[Entry]:
    """Yields the defaults that YAML can spell, as comments, so that the code's own stay in force."""
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    defaults = [*[None] * (len(positional) - len(signature.defaults)), *signature.defaults]
    arguments = dict(
        zip(
            (one.arg for one in positional + signature.kwonlyargs),
            defaults + signature.kw_defaults,
            strict=True,
        )
    )
    if missing := [name for name, default in arguments.items() if default is None and name not in given]:
        flags = " ".join(f"--param {name}=VALUE" for name in missing)
        raise UserError(f"{function.name} has no default for {', '.join(missing)}; add {flags}")
    if not signature.kwarg and (unknown := [name for name in given if name not in arguments]):
        raise UserError(
            f"{function.name} has no parameter {unknown[0]}; it takes {', '.join(arguments) or 'none'}"
        )
    for name, default in arguments.items():
        if isinstance(value := _literal(default), str | int | float):
            yield Entry(name, value, active=False)


def _training(tree: ast.Module, defaults: dict[str, Any], notes: list[str]) -> list[Entry]:
    """Returns `spec.training`, which must agree with what a script tells its own trainer."""
    length, size, groups, used = Entry("steps", 100, "or epochs"), 8, 1, _names(tree)
    adapter = next((name for name in _SCRIPT_SETTINGS if name in used), None)
    keywords = _keywords(tree, defaults) if adapter else {}
    if adapter:
        stated = [keywords.get(name, default) for name, default in _SCRIPT_SETTINGS[adapter].items()]
        if all(type(value) in (int, float) and (value > 0 or value == -1) for value in stated):
            size, groups, steps, epochs = stated
            if steps > 0:
                length = length._replace(value=steps)
            elif epochs > 0:
                length = Entry("epochs", epochs, "or steps")
        else:
            notes.append("The source does not spell out its batch size or length; set them as in the code.")
    settings = [length, Entry("globalBatchSize", size * groups, "samples in a step, over all devices")]
    if groups > 1:
        settings.append(Entry("microBatchSize", size, "the script accumulates gradients over such groups"))
    if keywords.get("bf16") is True or keywords.get("precision") in ("bf16", "bf16-mixed"):
        settings.append(Entry("precision", "bf16", "as in the script"))
    return settings


def _keywords(tree: ast.Module, parameters: dict[str, Any]) -> dict[str | None, Any]:
    """Returns the first value of each keyword argument. It may be a parameter's, or a constant's."""
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    known = {ast.unparse(node.targets[0]): _literal(node.value) for node in assignments} | parameters
    found: dict[str | None, Any] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword):
            value = node.value
            found.setdefault(
                node.arg, known.get(value.id, _UNKNOWN) if isinstance(value, ast.Name) else _literal(value)
            )
    return found


def _local_imports(root: Path, module: str) -> list[Path]:
    """Returns the files and packages in `root` that the module needs, itself first."""
    found, waiting = dict[Path, None](), [module]
    while waiting:
        name = waiting.pop(0)
        path = root / f"{name}.py" if (root / f"{name}.py").is_file() else root / name
        files = [path] if path.is_file() else sorted(path.glob("*.py")) and sorted(path.rglob("*.py"))
        if path in found or not files:
            continue
        found[path] = None
        for file in files:
            with suppress(UserError):  # It may never be imported.
                for node in ast.walk(_parse(file)):
                    if isinstance(node, ast.Import):
                        waiting += (alias.name.partition(".")[0] for alias in node.names)
                    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                        waiting.append(node.module.partition(".")[0])
    return list(found)
