"""Runs etcd, the API server, the controller manager and the scheduler."""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
from typing import NoReturn

from autostage.api.errors import UserError
from autostage.sandbox.binaries import Binaries
from autostage.sandbox.layout import Sandbox
from autostage.sandbox.network import API_ADDRESS, LoopbackNetwork, free_ports
from autostage.sandbox.pki import API_NAMES, Authority, write_key, write_kubeconfig

logger = logging.getLogger(__name__)

Flags = dict[str, object]

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def write_credentials(sandbox: Sandbox, network: LoopbackNetwork) -> None:
    folder = sandbox.state / "pki"
    folder.mkdir()
    users = Authority(folder, "ca")
    users.issue("apiserver", address=API_ADDRESS, hosts=("localhost", *API_NAMES))
    users.issue("admin", group="system:masters")
    write_kubeconfig(sandbox.kubeconfig, network.api_url, folder, "admin")
    for name in ("kube-controller-manager", "kube-scheduler"):
        users.issue(name, user=f"system:{name}")
        write_kubeconfig(folder / f"{name}.conf", network.api_url, folder, name)
    # etcd and the kubelet have no authorization, so they trust an authority that signs for no user.
    Authority(folder, "backend-ca").issue("backend", address=network.node_ip)
    write_key(folder / "service-account.key")


def component_flags(network: LoopbackNetwork) -> dict[str, Flags]:
    """Returns each component's flags.

    Paths are relative to the state folder, whose own name may hold a comma or a space.
    """
    client, peer = (f"https://{network.node_ip}:{port}" for port in free_ports(network.node_ip, 2))
    ca, certificate, key = "pki/backend-ca.crt", "pki/backend.crt", "pki/backend.key"
    etcd_tls = {"cert-file": certificate, "key-file": key, "trusted-ca-file": ca, "client-cert-auth": "true"}
    controller = {"secure-port": 0, "leader-elect": "false", "kube-api-qps": 500, "kube-api-burst": 1000}
    return {
        "etcd": {
            "data-dir": "etcd",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "unsafe-no-fsync": "true",
            **etcd_tls,
            **{f"peer-{flag}": value for flag, value in etcd_tls.items()},
        },
        "kube-apiserver": {
            "etcd-servers": client,
            "etcd-cafile": ca,
            "etcd-certfile": certificate,
            "etcd-keyfile": key,
            "bind-address": API_ADDRESS,
            "advertise-address": API_ADDRESS,
            "secure-port": network.api_port,
            "tls-cert-file": "pki/apiserver.crt",
            "tls-private-key-file": "pki/apiserver.key",
            "client-ca-file": "pki/ca.crt",
            "anonymous-auth": "false",
            "authorization-mode": "RBAC",
            "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
            "allow-privileged": "true",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "service-account-issuer": "https://kubernetes.default.svc.cluster.local",
            "service-account-key-file": "pki/service-account.key",
            "service-account-signing-key-file": "pki/service-account.key",
            "kubelet-preferred-address-types": "InternalIP",
            "kubelet-certificate-authority": ca,
            "kubelet-client-certificate": certificate,
            "kubelet-client-key": key,
            "shutdown-watch-termination-grace-period": "2s",
        },
        "kube-controller-manager": {
            **controller,
            "kubeconfig": "pki/kube-controller-manager.conf",
            "use-service-account-credentials": "true",
            "service-account-private-key-file": "pki/service-account.key",
            "root-ca-file": "pki/ca.crt",
            "flex-volume-plugin-dir": "flex-volumes",
            # The API server refuses loopback addresses in endpoints, so these would only fail and retry.
            "controllers": "*,-endpoints-controller,-endpointslice-controller",
        },
        "kube-scheduler": {**controller, "kubeconfig": "pki/kube-scheduler.conf"},
    }


class ControlPlane:
    """The processes of the control plane, which end with this one."""

    def __init__(self, sandbox: Sandbox, binaries: Binaries, network: LoopbackNetwork) -> None:
        self._sandbox = sandbox
        self._binaries = binaries
        self._flags = component_flags(network)
        self.started = False
        """Once set, a component that exits is started again, as a static pod would be."""

    async def run(self, name: str) -> NoReturn:
        log = self._sandbox.logs / f"{name}.log"
        while True:
            with log.open("ab") as output:
                process = await asyncio.create_subprocess_exec(
                    self._binaries[name],
                    *(f"--{flag}={value}" for flag, value in self._flags[name].items()),
                    cwd=self._sandbox.state,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )
            try:
                code = await process.wait()
            finally:
                # Its data is about to be deleted, so a graceful stop would save nothing.
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
            if not self.started:
                last = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
                raise UserError(f"{self._binaries[name]} exited with status {code}; {log} ends:\n{last}")
            logger.warning("%s exited with status %s; starting it again", name, code)
            await asyncio.sleep(1)
