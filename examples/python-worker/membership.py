"""The machine's identity: its keys, the join, renewal, and what they let it dial, verify and open."""

import asyncio
import base64
import json
import logging
import os
import random
import secrets
import ssl
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, x25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from pyhpke import AEADId, CipherSuite, KDFId, KEMId, KEMKey

# grpc compiles .proto files that it finds on sys.path.
sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
machines, machines_rpc = grpc.protos_and_services("outrigger/v1/machines.proto")
pb, worker_rpc = grpc.protos_and_services("outrigger/v1/worker.proto")
runs = grpc.protos("outrigger/v1/runs.proto")

log = logging.getLogger("machine")
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def store(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def keep(path: Path, fresh: bytes) -> bytes:
    if not path.exists():
        store(path, fresh)
    return path.read_bytes()


def pinned_ca(web: str, sha256: str) -> bytes:
    # Nothing is trusted yet; the token's hash vouches for the answer.
    with urllib.request.urlopen(f"{web}/ca.pem", context=ssl._create_unverified_context(), timeout=10) as reply:
        for certificate in x509.load_pem_x509_certificates(reply.read(1 << 20)):
            if certificate.fingerprint(SHA256()) == bytes.fromhex(sha256):
                return certificate.public_bytes(Encoding.PEM)
    raise SystemExit("the server has no CA that matches the join token")


class Machine:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        self.key = keep(folder / "key.pem", key)
        self.sealing_key = x25519.X25519PrivateKey.from_private_bytes(keep(folder / "sealing.key", os.urandom(32)))
        self.credential = keep(folder / "credential", secrets.token_urlsafe(32).encode()).decode()
        self.path = folder / "membership.pb"
        self.membership: Any = machines.Membership.FromString(self.path.read_bytes()) if self.path.exists() else None

    async def join(self, name: str, token: str) -> None:
        invite = json.loads(base64.urlsafe_b64decode(token.strip().removeprefix("otj_") + "=="))
        request = machines.JoinRequest(secret=invite["secret"], name=name, certificate_request=self._request())
        request.sealing_key = self.sealing_key.public_key().public_bytes_raw()
        tls = grpc.ssl_channel_credentials(pinned_ca(invite["web"], invite["caSha256"]))
        async with grpc.aio.secure_channel(invite["control"], tls) as channel:
            self._adopt(await machines_rpc.MachineServiceStub(channel).Join(request, timeout=10))

    async def renew(self) -> None:
        request = machines.RenewRequest(machine_uid=self.membership.machine_uid, certificate_request=self._request())
        # Without our certificate, which may have expired.
        tls = grpc.ssl_channel_credentials(self.membership.ca_bundle.encode())
        async with grpc.aio.secure_channel(self.membership.endpoints.control, tls) as channel:
            self._adopt(await machines_rpc.MachineServiceStub(channel).Renew(request, timeout=10))

    async def keep_renewed(self, broken: asyncio.Event) -> None:
        # It begins with a renewal, because a stored membership does not say how old it is.
        while True:
            try:
                await self.renew()
                broken.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(broken.wait(), self.membership.renew_after_ms / 1000)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise PermissionError("this machine was revoked") from None
                log.warning("cannot renew: %s", error.details())
            await asyncio.sleep(random.uniform(1, 5))

    def dial(self, endpoint: str) -> Any:
        member = self.membership
        tls = grpc.ssl_channel_credentials(member.ca_bundle.encode(), self.key, member.certificate.encode())
        return grpc.aio.secure_channel(endpoint, tls, KEEPALIVE)

    def verify(self, kind: Any, payload: bytes, signature: bytes) -> Any:
        name = kind.DESCRIPTOR.full_name
        for key in self.membership.signing_keys:
            with suppress(InvalidSignature):
                ed25519.Ed25519PublicKey.from_public_bytes(key).verify(signature, name.encode() + b"\0" + payload)
                return kind.FromString(payload)
        raise ValueError(f"an {name} has a bad signature")

    def open_secrets(self, assignment: Any) -> dict[str, bytes]:
        if not (sealed := assignment.sealed_secrets):
            return {}
        # cryptography's own HPKE takes no associated data.
        suite = CipherSuite.new(KEMId.DHKEM_X25519_HKDF_SHA256, KDFId.HKDF_SHA256, AEADId.CHACHA20_POLY1305)
        key = KEMKey.from_pyca_cryptography_key(self.sealing_key)
        context = suite.create_recipient_context(sealed[:32], key, info=b"outrigger.v1.Secrets")
        plain = context.open(sealed[32:], aad=f"{assignment.run}/{assignment.fence.attempt}".encode())
        return dict(pb.Secrets.FromString(plain).values)

    def _request(self) -> bytes:
        key = load_pem_private_key(self.key, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([])).sign(key, SHA256())
        return request.public_bytes(Encoding.DER)

    def _adopt(self, response: Any) -> None:
        store(self.path, response.membership.SerializeToString())
        self.membership = response.membership
