"""`python -m scripts.dashboards` writes the chart's Grafana dashboards."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from scripts.dashboards import cluster, job

FOLDER = Path(__file__).parents[2] / "charts/autostage/dashboards"


def files() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    boards = (cluster.dashboard(), job.dashboard())
    return {f"{board.uid}.json": encoder.encode(board) + "\n" for board in boards}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
