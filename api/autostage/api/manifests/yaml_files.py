"""Reads Kubernetes objects from YAML or JSON files, with the values that the cluster would get.

PyYAML's own rules differ from kubectl's: they make text of 3e-4, a date of 2026-01-01 and a number of 1:30.
"""

import json
import logging
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.constructor import ConstructorError

from autostage.api.errors import UserError

_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": f"{_TRUE}|{_FALSE}",
    "int": r"[-+]?(0[xX]_*[0-9a-fA-F][0-9a-fA-F_]*|0[oO]_*[0-7][0-7_]*|0[bB]_*[01][01_]*|[0-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": "<<",
}

# What comes along when YAML is copied from a page, and which the parser's own message does not name.
_PASTED = {
    rb"^```": "remove the Markdown fence in line {}",
    rb"(^ *|:|^ *-)\xc2\xa0": "line {} has a no-break space; replace each with a plain one",
    rb"^(//|/\*)": "line {} is a comment that neither YAML nor JSON allows; remove it",
}

_ALIAS_ALLOWANCE = 200_000
_ALIAS_GROWTH = 20
"""With its aliases written out, a file may hold this many times its own values, and the allowance."""
_CHARACTERS_PER_VALUE = 16
_TOO_MANY_ALIASES = "its aliases (*name) expand to too many values; use fewer, or do not nest them"

log = logging.getLogger(__name__)


def _number(text: str) -> int | float:
    """JSON has one kind of number, so 1.0 comes back from the API server as 1."""
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in _PLAIN_SCALARS.items()]
    }

    _room = _ALIAS_ALLOWANCE

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases grow exponentially in whatever reads the result, so they are counted first."""
        sizes: dict[int, int | None] = {}

        def size_of(part: yaml.Node) -> int:
            if id(part) not in sizes:
                sizes[id(part)] = None
                own, inner = 1, list[yaml.Node]()
                if isinstance(part, yaml.ScalarNode):
                    own += len(part.value) // _CHARACTERS_PER_VALUE
                elif isinstance(part, yaml.MappingNode):
                    inner = [each for pair in part.value for each in pair]
                else:
                    inner = part.value
                self._room += _ALIAS_GROWTH * own
                sizes[id(part)] = size = own + sum(map(size_of, inner))
                if size > self._room:
                    raise ConstructorError(None, None, _TOO_MANY_ALIASES, part.start_mark)
            if (known := sizes[id(part)]) is None:
                problem = "an alias stands inside its own anchor; write the value out"
                raise ConstructorError(None, None, problem, part.start_mark)
            return known

        size = size_of(node)
        self._room -= size
        return super().construct_document(node)

    def read_bool(self, node: yaml.ScalarNode) -> bool:
        return re.fullmatch(_TRUE, self.construct_scalar(node)) is not None

    def read_number(self, node: yaml.ScalarNode) -> int | float:
        text = self.construct_scalar(node).replace("_", "")
        try:
            if re.fullmatch("[-+]?0[0-7]+", text):
                return int(text, 8)
            return int(text, 0) if re.fullmatch("[-+]?(0[xXoObB].+|[1-9][0-9]*)", text) else _number(text)
        except ValueError:
            problem = f"{node.value:.40} is not a number that JSON can hold; put it in quotes to pass text"
            raise ConstructorError(None, None, problem, node.start_mark) from None

    def read_mapping(self, node: yaml.Node) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise ConstructorError(None, None, "!!map is for mappings only", node.start_mark)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key must be plain text; render any {{ template }} first"
                raise ConstructorError(None, None, problem, key.start_mark)
            if key.value in own:
                raise ConstructorError(None, None, f"{key.value} is set twice; remove one", key.start_mark)
            content = self.construct_object(value, deep=True)
            if key.tag == _TAG + "merge":
                for source in content if isinstance(content, list) else [content]:
                    if not isinstance(source, dict):
                        raise ConstructorError(None, None, "<< takes only mappings", key.start_mark)
                    merged = source | merged
                continue
            if (spelling := self._as_kubectl_spells(key)) != key.value:
                log.warning(
                    "line %d: kubectl turns the key %s into %s; put it in quotes before you apply this file",
                    key.start_mark.line + 1,
                    key.value,
                    spelling,
                )
            own[key.value] = content
        return merged | own

    def _as_kubectl_spells(self, key: yaml.ScalarNode) -> str:
        if key.tag == _TAG + "bool":
            return json.dumps(self.read_bool(key))
        if key.tag in (_TAG + "int", _TAG + "float"):
            with suppress(ConstructorError):
                return json.dumps(self.read_number(key))
        return key.value


# Only what JSON can hold; any other tag is refused.
_Loader.yaml_constructors = {
    _TAG + "null": _Loader.construct_yaml_null,
    _TAG + "bool": _Loader.read_bool,
    _TAG + "int": _Loader.read_number,
    _TAG + "float": _Loader.read_number,
    _TAG + "str": _Loader.construct_yaml_str,
    _TAG + "seq": _Loader.construct_sequence,
    _TAG + "map": _Loader.read_mapping,
    None: _Loader.construct_undefined,
}


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is set twice")
    return mapping


def _parse(content: bytes) -> list[Any]:
    try:
        # Many times faster on a large node list. What it refuses, the YAML reader explains by line.
        return [
            json.loads(
                content, parse_float=_number, parse_constant=_number, object_pairs_hook=_without_duplicates
            )
        ]
    except ValueError:
        return list(yaml.load_all(content, _Loader))


def parse_value(text: str) -> Any:
    """Parses one value as it would be read in a manifest. Raises `yaml.YAMLError`."""
    return yaml.load(text, _Loader)


def _syntax_remedy(content: bytes) -> str:
    for pattern, remedy in _PASTED.items():
        if found := re.search(pattern, content, re.MULTILINE):
            return remedy.format(content.count(b"\n", 0, found.start()) + 1)
    return "check the quotes and the indentation (spaces, not tabs)"


def read_objects(path: Path) -> list[dict[str, Any]]:
    """Returns every object in the file, in order, with each List replaced by its items."""
    try:
        documents = _parse(content := path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}", "InvalidFile") from error
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem
        if not isinstance(error, ConstructorError):
            problem = f"not valid YAML: {problem}; {_syntax_remedy(content)}"
        raise UserError(f"{path}{where}: {problem}", "InvalidFile") from error
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{path}: not a text file ({cause}); save it as UTF-8", "InvalidFile") from error
    except RecursionError as error:
        raise UserError(f"{path}: is nested too deeply to be a manifest", "InvalidFile") from error

    objects = []
    for document in documents:
        if document is None:
            continue
        items, kind = [document], ""
        if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            items, kind = document.get("items") or [], document["kind"].removesuffix("List")
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise UserError(
                f"{path}: holds something other than Kubernetes objects; "
                "each document must be a mapping with apiVersion, kind and metadata",
                "InvalidFile",
            )
        # The API server's own NodeList and PodList leave the kind out of their items.
        objects += [{"kind": kind} | item if kind else item for item in items]
    return objects
