"""The panels, variables and frame that both dashboards are made of."""

from collections.abc import Mapping, Sequence
from itertools import count
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, common, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders import dashboard as board
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

OPERATOR = 'namespace="$operator_namespace"'
"""Selects the operator's own series. A tenant's pod could export the same names from another namespace."""

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = timeseries.Panel | stat.Panel | table.Panel | bargauge.Panel
_P = TypeVar("_P", timeseries.Panel, stat.Panel, table.Panel, bargauge.Panel)


def aggregate(function: str, by: str, expression: str) -> str:
    return f"{function} by ({by}) ({expression})" if by else f"{function}({expression})"


def _query(expression: str, legend: str = "", index: int = 0) -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(ascii_uppercase[index])
    return query.legend_format(legend or "__auto")


def _framed(panel: _P, title: str, unit: str, width: int, height: int = 8) -> _P:
    return panel.title(title).datasource(SOURCE).unit(unit).span(width).height(height)


def _plain() -> board.FieldColor:
    """Grafana would otherwise turn any value above 80 red."""
    return board.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue")


def _latest() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def number(title: str, unit: str, expression: str, width: int = 4) -> stat.Panel:
    panel = _framed(stat.Panel(), title, unit, width, height=4).with_target(_query(expression).instant())
    return panel.reduce_options(_latest()).color_scheme(_plain()).graph_mode(options.BigValueGraphMode.NONE)


def words(title: str, expression: str, legend: str) -> stat.Panel:
    """Shows a series' labels in place of its value."""
    panel = number(title, "none", expression).targets([_query(expression, legend).instant()])
    return panel.text_mode(options.BigValueTextMode.NAME)


def lines(title: str, unit: str, series: Mapping[str, str], width: int = 8) -> timeseries.Panel:
    """`series` maps each legend to its query. What is predicted or allowed, not measured, is dashed."""
    queries = [_query(query, legend, i).range() for i, (legend, query) in enumerate(series.items())]
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    dashes = model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [8, 8]})
    return (
        _framed(timeseries.Panel(), title, unit, width)
        .targets(list(queries))
        .axis_soft_min(0)
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
        .override_by_regexp("/(^| )(predicted|guaranteed|limit)$/", [dashes])
    )


def areas(title: str, unit: str, series: Mapping[str, str], width: int = 8) -> timeseries.Panel:
    stacked = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return lines(title, unit, series, width).stacking(stacked).fill_opacity(60)


def bars(title: str, expression: str, label: str, width: int) -> bargauge.Panel:
    return (
        _framed(bargauge.Panel(), title, "short", width)
        .with_target(_query(expression).instant())
        .display_name(f"${{__field.labels.{label}}}")
        .reduce_options(_latest())
        .color_scheme(_plain())
        .orientation(options.VizOrientation.HORIZONTAL)
        .min(0)
    )


def listing(title: str, expression: str, width: int) -> table.Panel:
    """A row of labels for each series."""
    hidden = {"excludeByName": {"Time": True, "Value": True}}
    return (
        _framed(table.Panel(), title, "none", width)
        .with_target(_query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=hidden))
    )


def label_choice(name: str, selector: str, label: str) -> board.QueryVariable:
    return (
        board.QueryVariable(name)
        .datasource(SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def assemble(
    name: str,
    variables: Sequence[board.QueryVariable | board.CustomVariable],
    rows: Mapping[str, Sequence[Panel]],
) -> model.Dashboard:
    others = board.DashboardLink("Autostage").type(model.DashboardLinkType.DASHBOARDS).tags(["autostage"])
    dashboard = (
        board.Dashboard(f"Autostage / {name.capitalize()}")
        .uid(f"autostage-{name}")
        .tags(["autostage"])
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .with_variable(board.DatasourceVariable("datasource").type("prometheus"))
        # The chart puts its release's namespace here.
        .with_variable(board.ConstantVariable("operator_namespace").value("autostage-system"))
    )
    for variable in variables:
        dashboard.with_variable(variable)
    ids = count(1)
    for title, panels in rows.items():
        dashboard.with_row(board.Row(title).id(next(ids)))
        for panel in panels:
            dashboard.with_panel(panel.id(next(ids)))
    return dashboard.build()
