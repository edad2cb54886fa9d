"""Starts a replica as a child process, on this machine."""

import datetime
import io
import ipaddress
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from sampler.errors import StartupError
from sampler.options import EngineOptions
from sampler.process import start_child
from sampler_protos.channels import TOKEN_VARIABLE, Endpoint

COMMAND: tuple[str, ...] = (sys.executable, "-m", "sampler.serving.replica")


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    """What one replica is started with."""

    index: int
    engine: EngineOptions
    tls: bool
    threads: int | None = None
    shares_gpu: bool = False


class Process(Protocol):
    """A replica from the moment it is launched. Both methods block."""

    def wait_until_ready(self) -> Endpoint: ...

    def kill(self) -> None:
        """May be repeated, and ends `wait_until_ready` with a StartupError."""


class LocalProcess:
    """Each has a token and a TLS key of its own, so the operator's never leave the front end."""

    def __init__(self, config: ReplicaConfig, host: str = "127.0.0.1") -> None:
        self._index, self._token = config.index, secrets.token_hex(32)
        self._tls = _key_and_certificate(host) if config.tls else None
        threads = {"OMP_NUM_THREADS": str(config.threads)} if config.threads else {}
        inherited = {name: text for name, text in os.environ.items() if name != TOKEN_VARIABLE}
        if config.shares_gpu:  # NCCL allows that only between what it takes for different hosts.
            name = inherited.get("NCCL_HOSTID") or socket.gethostname()
            inherited["NCCL_HOSTID"] = f"{name}-replica-{config.index}"
        command, settings = [*COMMAND, str(config.index)], [config, host, self._token, self._tls]
        self._child = start_child(
            command, settings, stdout=subprocess.PIPE, env=threads | inherited
        )

    def wait_until_ready(self) -> Endpoint:
        assert self._child.stdout
        output, lines = io.TextIOWrapper(self._child.stdout, "utf-8", "replace"), []
        for line in output:
            if ready := re.fullmatch(r"Serving .* at (\S+)\n", line):
                break
            lines.append(line)
        else:
            self.kill()
            cause = "".join(lines).strip() or f"it exited with status {self._child.returncode}"
            raise StartupError(f"replica {self._index}: {cause}")
        # Libraries may print more, and a full pipe would block them.
        threading.Thread(target=sys.stderr.writelines, args=[output], daemon=True).start()
        roots = self._tls[1] if self._tls else None
        return Endpoint(
            address=ready[1],
            token=self._token,
            tls=bool(roots),
            root_certificates=roots,
            keepalive_seconds=None,
        )

    def kill(self) -> None:
        self._child.kill()
        # A process that is stuck in a driver cannot die, and must not hold up the fleet.
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(10)


def _key_and_certificate(host: str) -> tuple[bytes, bytes]:
    """Self-signed. The front end trusts no other for this replica."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string("CN=replica")
    try:
        subject: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    validity = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), *validity
        )
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(pem)
    )
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, certificate
