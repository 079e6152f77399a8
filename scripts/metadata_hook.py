"""Makes the distribution depend on every group of `[dependency-groups]`, so that each is listed only once."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class AllGroups(MetadataHookInterface):
    """The hook that hatchling calls for the dynamic field `dependencies`."""

    def update(self, metadata: dict[str, Any]) -> None:
        groups = tomllib.loads(Path(self.root, "pyproject.toml").read_text())["dependency-groups"]
        entries = (entry for group in groups.values() for entry in group)
        metadata["dependencies"] = [entry for entry in entries if isinstance(entry, str)]
