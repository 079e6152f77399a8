"""Writes keys and certificates.

Other users of the machine share loopback, so every port asks for a client certificate.
"""

import base64
import datetime
import ipaddress
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from autostage.sandbox.layout import MARK

API_NAMES = (
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
)


def write_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    path.touch(0o600)
    path.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    return key


class Authority:
    """A certificate authority. It writes `NAME.crt` and `NAME.key` for itself and for each subject."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"autostage-sandbox-{name}")])
        self._key = write_key(folder / f"{name}.key")
        signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self._sign(name, self._subject, self._key, [x509.BasicConstraints(True, None), signs_certificates])

    def issue(
        self, name: str, user: str = "", group: str = "", address: str = "", hosts: tuple[str, ...] = ()
    ) -> None:
        subject = [x509.NameAttribute(NameOID.COMMON_NAME, user or name)]
        if group:
            subject.append(x509.NameAttribute(NameOID.ORGANIZATION_NAME, group))
        extensions: list[x509.ExtensionType] = [x509.BasicConstraints(False, None)]
        if address:
            names = [x509.IPAddress(ipaddress.ip_address(address)), *map(x509.DNSName, hosts)]
            extensions.append(x509.SubjectAlternativeName(names))
        self._sign(name, x509.Name(subject), write_key(self._folder / f"{name}.key"), extensions)

    def _sign(
        self,
        name: str,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extensions: list[x509.ExtensionType],
    ) -> None:
        now = datetime.datetime.now(datetime.UTC)
        builder = (
            x509.CertificateBuilder(self._subject, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(hours=1))
            .not_valid_after(now + datetime.timedelta(days=365))
            # Python 3.13 verifies strictly, and refuses a chain without key identifiers.
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        for extension in extensions:
            builder = builder.add_extension(extension, not isinstance(extension, x509.SubjectAlternativeName))
        certificate = builder.sign(self._key, hashes.SHA256())
        (self._folder / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


def write_kubeconfig(path: Path, server: str, folder: Path, user: str) -> None:
    def data(file: str) -> str:
        return base64.b64encode((folder / file).read_bytes()).decode()

    name = "autostage-sandbox"
    credentials = {"client-certificate-data": data(f"{user}.crt"), "client-key-data": data(f"{user}.key")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": name, "cluster": {"server": server, "certificate-authority-data": data("ca.crt")}}
        ],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
        "current-context": name,
    }
    path.touch(0o600)
    path.write_text(f"{MARK}\n{yaml.safe_dump(config)}")
