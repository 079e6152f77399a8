"""Reads the chart's settings from the operator's Deployment."""

from typing import NamedTuple

from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import ClusterSettings
from autostage.cli.cluster.connection import FORBIDDEN, Connection
from autostage.operator.core.objects import Object, dig
from autostage.operator.core.settings import Settings

_OPERATOR = "app.kubernetes.io/name=autostage,app.kubernetes.io/component=operator"


class Installation(NamedTuple):
    """The installed chart's settings that a probe's pods need."""

    image: str
    settings: ClusterSettings
    network_policies: bool = True
    pull_secrets: tuple[Object, ...] = ()


def read_installation(connection: Connection, namespace: str) -> Installation:
    """Looks in one namespace only, since any tenant can give a Deployment the operator's labels."""
    remedy = "pass --image, and --values if the cluster has network profiles"
    try:
        found = connection.get(
            f"/apis/apps/v1/namespaces/{namespace}/deployments", {"labelSelector": _OPERATOR}
        )
    except UserError as error:
        if error.reason != FORBIDDEN:
            raise
        raise UserError(
            f"you may not list Deployments in {namespace}, to find the runtime image; {remedy}",
            FORBIDDEN,
        ) from None
    if not dig(found, "items"):
        raise UserError(
            f"there is no operator in {namespace}; check --operator-namespace, or {remedy}",
            "NoOperator",
        )
    pod = dig(found, "items")[0]["spec"]["template"]["spec"]
    variables = pod["containers"][0].get("env", [])
    settings = Settings.from_environment(
        {
            variable["name"]: variable["value"].replace("$$", "$")
            for variable in variables
            if "value" in variable
        }
    )
    # A Secret's name means nothing in another namespace.
    secrets = pod.get("imagePullSecrets", []) if namespace == connection.namespace else []
    return Installation(settings.runtime_image, settings.cluster, settings.network_policies, tuple(secrets))
