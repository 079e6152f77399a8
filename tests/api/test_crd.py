import re
from collections.abc import Iterator
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity as reference_quantity

from autostage.api.bundled import bundled
from autostage.api.codegen.crd import definition, generated_files, queue_definition
from autostage.api.encoding.quantity import parse_quantity


def fields(schema: dict[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


def test_the_generated_files_are_current() -> None:
    for path, text in generated_files().items():
        assert path.read_text(encoding="utf-8") == text, f"{path} is stale; run `make crds`"


@pytest.mark.parametrize("resource", [definition, queue_definition])
def test_kubectl_explain_and_the_reference_have_words_for_every_field(resource) -> None:
    schema = resource()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    bare = [path for path, field in fields(schema) if not field.get("description")]
    assert bare == [".apiVersion", ".kind", ".metadata"]
    page = bundled("docs/reference/fields.md").read_text(encoding="utf-8").replace("[]", "")
    kind = resource()["spec"]["names"]["kind"]
    for part in ("spec", "status"):
        table = page.partition(f"### {kind} {part}\n")[2].partition("\n#")[0]
        listed = re.findall(r"^\| `(.+?)` ", table, re.MULTILINE)
        assert listed == [path[1:] for path, _ in fields(schema["properties"][part])]


@given(
    st.decimals(0, 10**6, places=3),
    st.sampled_from(
        ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Ei", "e3", "E-2"]
    ),
)
def test_quantities_agree_with_the_kubernetes_client(number: object, suffix: str) -> None:
    text = f"{number}{suffix}"
    assert parse_quantity(text) == pytest.approx(float(reference_quantity(text)), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    "value", ["", "8GB", "1K", "1 Gi", "Gi", "1e", "1e999", "nan", True, None, [1], "1_000"]
)
def test_bad_quantities_are_refused(value: object) -> None:
    with pytest.raises(ValueError, match="not a Kubernetes quantity"):
        parse_quantity(value)
