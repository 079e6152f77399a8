"""The pages, headings, files and names that the manual refers to exist, as do the pages that code names."""

import os
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
ABOUT_CODE = [*ROOT.glob("docs/internals/*.md"), ROOT / "docs/reference/glossary.md"]
FOLDERS = {path.parents[2].name for path in ROOT.glob("*/autostage/*/__init__.py")} | {
    *("benchmarks", "charts", "crds", "docs", "manifests", "scripts", "tests")
}


@cache
def read(path):
    return path.read_text(encoding="utf-8")


@cache
def source_files():
    suffixes = {".py", ".yaml", ".json", ".txt", ".tpl", ".cpp"}
    found = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    return [*found, ROOT / "Makefile", ROOT / "Dockerfile", ROOT / "pyproject.toml"]


def matches(pattern, files):
    found = [(path, match) for path in files for match in re.findall(pattern, read(path))]
    assert found
    return found


def broken(references, exists):
    return [f"{os.path.relpath(path, ROOT)}: {name}" for path, name in references if not exists(path, name)]


def target_exists(folder, link):
    path, _, anchor = link.partition("#")
    target = folder / path
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", read(target)), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_their_anchors_resolve():
    def exists(page, link):
        return target_exists(page.parent, page.name + link if link.startswith("#") else link)

    assert broken(matches(r"\]\(([^):]+)\)", PAGES), exists) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link for _, link in matches(r"\]\(([^)#]+)", [index])}
    assert set(ROOT.glob("docs/*/*.md")) - listed == set()


def test_pages_that_the_code_names_exist():
    named = matches(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", source_files())
    assert broken(named, lambda _, link: target_exists(ROOT, link)) == []


def test_source_paths_exist():
    """The manual writes `api/dims.py` for `api/autostage/api/dims.py`."""

    def exists(_, path):
        top, _, rest = path.partition("/")
        return (ROOT / path).exists() or (ROOT / top / "autostage" / top / rest).exists()

    paths = matches(rf"`((?:{'|'.join(FOLDERS)})/[\w./-]*)`", PAGES)
    forbidden = "operator/__init__.py"
    assert broken(paths, lambda page, path: path == forbidden or exists(page, path)) == []


def test_dotted_names_exist():
    """Nothing is imported, which would take seconds: a name must be a module, or a word in one."""

    def exists(_, dotted):
        top, *parts = re.split(r"[.:]| import ", dotted)
        path = ROOT / parts[0] / top if top == "autostage" else ROOT / top
        while parts and (path / parts[0]).is_dir():
            path /= parts.pop(0)
        if not parts:
            return True
        module = path / f"{parts[0]}.py"
        module, names = (module, parts[1:]) if module.exists() else (path / "__init__.py", parts)
        return module.exists() and set(names) <= set(re.findall(r"\w+", read(module)))

    packages = "|".join(FOLDERS)
    pattern = rf"(?:\bautostage\.(?:{packages})\b|(?<=-m )(?:{packages})\b)(?:[.:]\w+)*(?: import \w+)?"
    current = [page for page in PAGES if page.name != "CHANGELOG.md"]
    assert broken(matches(pattern, current), exists) == []


def test_names_in_the_pages_about_the_code_exist():
    code = [path for path in source_files() if path != Path(__file__)]
    words = {word for path in code for word in re.findall(r"\w+", read(path))}
    words |= {part for path in code for part in (path.parent.name, path.stem)}
    names = matches(r"`([A-Za-z_][\w.]*)(?:\(\))?`", ABOUT_CODE)
    assert broken(names, lambda _, name: set(name.split(".")) <= words) == []
