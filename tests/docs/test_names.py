"""A public class's name means one thing in the source, and modules and public classes say what they are."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("api", "cli", "operator", "placement", "report", "runtime", "sandbox")


def public_classes(parent):
    """Yields the classes that can be imported, which leaves out those inside a function."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        if isinstance(node, ast.ClassDef):
            if node.name.startswith("_"):
                continue
            yield node
        yield from public_classes(node)


def problems(root):
    found, places = [], defaultdict(list)
    for path in sorted(path for name in PACKAGES for path in (root / name / "autostage").rglob("*.py")):
        file, module = path.relative_to(root), ast.parse(path.read_bytes())
        if not ast.get_docstring(module):
            found.append(f"{file}: the module has no docstring")
        for node in public_classes(module):
            places[node.name].append(f"{file}:{node.lineno}")
            if not ast.get_docstring(node):
                found.append(f"{file}:{node.lineno}: class {node.name} has no docstring")
    assert places, f"there is no source under {root}"
    twice = (f"{name} is defined in {' and '.join(files)}" for name, files in places.items() if files[1:])
    return [*found, *twice]


def test_public_classes_have_unique_names_and_docstrings():
    found = problems(ROOT)
    assert not found, "\n".join(found)


def test_the_check_finds_each_kind_of_problem(tmp_path):
    for package, text in {
        "api": '"""A."""\nclass Job:\n """B."""',
        "cli": "class Job: 0\nclass _Own: 0",
    }.items():
        (folder := tmp_path / package / "autostage").mkdir(parents=True)
        (folder / "job.py").write_text(text)
    assert problems(tmp_path) == [
        "cli/autostage/job.py: the module has no docstring",
        "cli/autostage/job.py:1: class Job has no docstring",
        "Job is defined in api/autostage/job.py:2 and cli/autostage/job.py:1",
    ]
