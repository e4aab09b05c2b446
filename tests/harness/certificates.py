"""Throwaway certificate authorities, made with the openssl command."""

import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

from .support import unique

NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
SETTINGS = """
[ca]
default_ca = authority
[authority]
database = index
serial = serial
new_certs_dir = .
certificate = ca.pem
private_key = ca.key
default_md = sha256
policy = any_name
copy_extensions = copy
[any_name]
commonName = supplied
"""


class Identity(NamedTuple):
    cert: Path
    key: Path

    @property
    def toml(self) -> str:
        return f'cert = "{self.cert}", key = "{self.key}"'


class Authority:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cert = folder / "ca.pem"
        (folder / "ca.conf").write_text(SETTINGS)
        (folder / "index").touch()
        (folder / "serial").write_text("01\n")
        subject = ["-subj", f"/CN={unique('authority')}", "-addext", "keyUsage=keyCertSign"]
        self._openssl("req", "-x509", *NEW_KEY, *subject, "-keyout", "ca.key", "-out", "ca.pem")

    def issue(self, host: str = "localhost", expired: bool = False, self_signed: bool = False) -> Identity:
        """A self-signed one says that it is an authority, as those from `openssl req -x509` do."""
        name = unique("leaf")
        subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{host}"]
        subject += ["-addext", "basicConstraints=critical,CA:TRUE"] * self_signed
        self._openssl("req", *NEW_KEY, *subject, "-keyout", f"{name}.key", "-out", f"{name}.csr")
        life = ["-startdate", "20200101000000Z", "-enddate", "20200201000000Z"] if expired else ["-days", "2"]
        signer = ["-selfsign", "-keyfile", f"{name}.key"] * self_signed
        files = ["-in", f"{name}.csr", "-out", f"{name}.pem"]
        self._openssl("ca", "-config", "ca.conf", "-batch", "-notext", *life, *signer, *files)
        return Identity(self.folder / f"{name}.pem", self.folder / f"{name}.key")

    def client_context(self, identity: Identity | None = None) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.cert)
        if identity:
            context.load_cert_chain(*identity)
        return context

    def _openssl(self, *arguments: str) -> None:
        done = subprocess.run(["openssl", *arguments], cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
