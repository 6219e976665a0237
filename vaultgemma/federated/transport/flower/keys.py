"""The server's TLS certificate and the silos' keys. Each private key is made where it is used, and stays there."""

import datetime
import hashlib
import ipaddress
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from vaultgemma.errors import InputError, check_range
from vaultgemma.storage import files

_Loaded = TypeVar("_Loaded")
_CERTIFICATE, _SERVER_KEY = "server.crt", "server.pem"  # No silo's files end like these, whatever its name.


def make_server_key(hosts: list[str], folder: Path, days: int) -> Path:
    """Write a key and a self-signed certificate for these names and addresses. Returns the certificate's path."""
    check_range("--days", days, at_least=1, at_most=36_500)
    key, now = ec.generate_private_key(ec.SECP384R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "vaultgemma server")])
    start, end = now - datetime.timedelta(days=1), now + datetime.timedelta(days=days)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), start, end)
        .add_extension(x509.SubjectAlternativeName([_host(host) for host in hosts]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return _write_pair(key, folder / _SERVER_KEY, certificate.public_bytes(pem.Encoding.PEM), folder / _CERTIFICATE)


def make_silo_key(name: str, folder: Path) -> Path:
    """Write NAME.key and NAME.pub. Returns the path of the second."""
    check_name(name)
    key = ec.generate_private_key(ec.SECP384R1())
    return _write_pair(key, folder / f"{name}.key", public_bytes(key.public_key()), folder / f"{name}.pub")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InputError(f"{name!r} is not a silo's name. Use up to 64 letters, digits, hyphens and underscores.")


def write_private(key: PrivateKeyTypes, path: Path) -> None:
    """A new file that only its owner can read, and that git leaves out."""
    _check_absent(path)
    files.check_can_create(path, "--out")
    files.make_folder(path.parent)
    _hide_from_git(path)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    files.sync(path)


def fingerprint(content: bytes) -> str:
    """What `sha256sum` prints for a file of these bytes."""
    return hashlib.sha256(content).hexdigest()


def public_bytes(key: PublicKeyTypes) -> bytes:
    """As Flower's nodes present a key, and as NAME.pub holds it."""
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)


def server_pair(folder: Path) -> tuple[Path, Path]:
    """The paths of the server's certificate and key, if they are valid and belong together."""
    certificate_path, key_path = folder / _CERTIFICATE, folder / _SERVER_KEY
    fix = "Make a pair with `vaultgemma server-key`."
    certificate = _load(certificate_path, x509.load_pem_x509_certificate, "a certificate", fix)
    key = _load_private(key_path, fix)
    if public_bytes(key.public_key()) != public_bytes(certificate.public_key()):
        raise InputError(f"{key_path} is not the key of {certificate_path}. {fix}")
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.datetime.now(datetime.UTC) <= end:
        raise InputError(f"{certificate_path} is valid only from {start:%F} to {end:%F}. {fix}")
    return certificate_path, key_path


def registered(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Each silo's public key. No two names may share one, so a key stands for one silo."""
    owners: dict[bytes, str] = {}
    for name in names:
        path, fix = folder / f"{name}.pub", f"Have the silo run `vaultgemma silo-key {name}`, and put its file there."
        key = _load(path, pem.load_pem_public_key, "a public key", fix)
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InputError(f"{path} is not an ECDSA key. {fix}")
        if (owner := owners.setdefault(public_bytes(key), name)) != name:
            raise InputError(f"{path} holds the same key as {owner}.pub. {fix}")
    return {name: key for key, name in owners.items()}


def silo_key(path: Path) -> ec.EllipticCurvePrivateKey:
    fix = "Give --key the NAME.key that `vaultgemma silo-key` wrote."
    if not isinstance(key := _load_private(path, fix), ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not an ECDSA key. {fix}")
    return key


def trusted(path: Path) -> str:
    """The certificates that the server's must be, or be signed by."""
    fix = "Give --certificate a copy of the server's server.crt."
    certificates = _load(path, x509.load_pem_x509_certificates, "a certificate", fix)
    return "".join(certificate.public_bytes(pem.Encoding.PEM).decode() for certificate in certificates)


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*", host):
            raise InputError(f"{host!r} is not a host's name or address. Leave out any https:// and port.") from None
        return x509.DNSName(host)


def _write_pair(key: ec.EllipticCurvePrivateKey, private_path: Path, public: bytes, public_path: Path) -> Path:
    _check_absent(private_path, public_path)
    write_private(key, private_path)
    files.write(public_path, public, replace=False)
    return public_path


def _check_absent(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and a key is never overwritten. Remove it, or give --out another folder.")


def _hide_from_git(private_path: Path) -> None:
    """A folder of keys ignores itself. In one that holds other things, the private key alone is ignored."""
    ignored = private_path.with_name(".gitignore")
    lines = ignored.read_bytes().splitlines() if ignored.exists() else []
    if b"*" not in lines:
        line = b"/" + os.fsencode(private_path.name) if files.all_entries(private_path.parent) else b"*"
        files.write(ignored, b"\n".join([*lines, line, b""]), replace=True)


def _load_private(path: Path, fix: str) -> PrivateKeyTypes:
    key = _load(path, lambda content: pem.load_pem_private_key(content, None), "a private key with no password", fix)
    if path.stat().st_mode & 0o007:
        raise InputError(f"Any user of this machine may read or change {path}. Run: chmod o= {path}")
    return key


def _load(path: Path, parse: Callable[[bytes], _Loaded], kind: str, fix: str) -> _Loaded:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {fix}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not {kind}, in PEM format. {fix}") from None
