"""Where a broker is, and how to trust it and log in to it."""

import contextlib
import hashlib
import ipaddress
import re
import ssl
import string
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from covey.errors import InputError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
"""Addresses to listen on everywhere, each with the one by which this machine reaches it."""

CHAIN_OID = "2.25.188207347109427360741962931605238427841"
"""Of the extension in which a supervised broker's certificate carries the fleet's chain of keys."""

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name.


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy that allows CONNECT."""

    host: str
    port: int
    login: str = ""
    """USER:PASSWORD."""


@dataclass(frozen=True)
class Access:
    """What a broker of the user's own needs beyond its URL, from the flags that start alike."""

    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    alpn: str | None = None
    client_id: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    proxy: Proxy | None = None
    flag: str = field(default="--broker", compare=False)
    """How those flags start."""

    def __bool__(self) -> bool:
        return self != Access()

    @property
    def files(self) -> list[Path]:
        return [each for each in (self.ca, self.certificate, self.key) if each]

    def as_suits(self, endpoint: "Endpoint") -> "Access":
        """Less what that kind of address has no use for."""
        plain = replace(self, ca=None, certificate=None, key=None, alpn=None)
        return replace(
            self if endpoint.secure else plain, headers=self.headers * bool(endpoint.path)
        )


@dataclass(frozen=True)
class Endpoint:
    """A broker's address, with the credentials and the trust to use there."""

    scheme: str
    host: str
    port: int
    path: str = ""
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    pin: bytes = b""
    query: str = field(default="", repr=False)
    """A WebSocket's. It may hold a secret, so it is treated as the password is."""
    access: Access = field(default=Access(), repr=False)

    def __post_init__(self) -> None:
        access, flag = self.access, self.access.flag
        if not self.secure and (given := next(iter(access.files), access.alpn)):
            raise InputError(
                f"{given} is for TLS, but {self.url} has none, so nothing would be checked",
                f"Write {self.scheme}s:// with the broker's TLS port, or leave that out.",
            )
        if access.key and not access.certificate:
            raise InputError(
                f"the TLS key {access.key} has no certificate, so it would not be used",
                f"Give {flag}-cert with {flag}-key.",
            )
        if access.headers and not self.path:
            raise InputError(
                f"{flag}-header is for WebSockets, which {self.url} does not use",
                "Write wss:// with the broker's WebSocket port, or leave the header out.",
            )

    @property
    def url(self) -> str:
        """With no credentials, so it is safe in a log or a token."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"

    @property
    def secure(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def digest(self) -> bytes:
        """It changes with the address, the login, the flags and the content of each TLS file."""
        terms = self.url, self.username, self.password, self.query, self.access
        digest = hashlib.sha256(repr(terms).encode())
        for file in self.access.files:
            with contextlib.suppress(OSError):  # `tls` says so.
                digest.update(file.read_bytes())
        return digest.digest()

    def tls(self, *, check_dates: bool = True) -> ssl.SSLContext:
        context, access = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), self.access
        if access.alpn:
            context.set_alpn_protocols([access.alpn])
        if self.pin:  # `key_pin` is checked instead, before anything is sent.
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            return context
        try:
            if access.ca:
                context.load_verify_locations(access.ca)
            else:
                context.load_default_certs()
            if access.certificate:
                context.load_cert_chain(access.certificate, access.key, password="")
        except OSError as error:
            files = ", ".join(map(str, access.files))
            raise InputError(
                f"can't load the TLS files {files}: {error.strerror or error}",
                "Give PEM files, with a key that matches the certificate and has no passphrase.",
            ) from None
        if not check_dates:
            context.verify_flags |= _NO_CHECK_TIME
        return context


def key_pin(certificate: bytes) -> bytes:
    """That of a DER certificate's public key."""
    from cryptography import x509

    return pin_of(x509.load_der_x509_certificate(certificate).public_key())


def pin_of(key: "CertificatePublicKeyTypes") -> bytes:
    """Its SHA-256, which outlives any certificate, and any clock."""
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return hashlib.sha256(
        key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    ).digest()


def chains_in(certificate: bytes) -> list[bytes]:
    """The fleet's chain of keys, if a DER certificate carries it."""
    from cryptography import x509

    with contextlib.suppress(ValueError, x509.DuplicateExtension):
        extensions = x509.load_der_x509_certificate(certificate).extensions
        return [x.value.public_bytes() for x in extensions if x.oid.dotted_string == CHAIN_OID]
    return []


def unescaped_password() -> InputError:
    """It quotes none of the URL, as there is no telling where the password ends."""
    return InputError(
        "a broker's URL has #, / or ? before its @",
        "In a user's name or a password, write %23 for #, %2F for / and %3F for ?. After the host, "
        "write %40 for @.",
    )


def parse_url(url: str) -> Endpoint:
    if re.search(r"://.*[#/?].*@", url, re.DOTALL):
        raise unescaped_password()
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in _PORTS and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            web = parts.scheme.startswith("ws")
            return Endpoint(
                parts.scheme,
                parts.hostname,
                parts.port or _PORTS[parts.scheme],
                quote(parts.path or "/mqtt", string.punctuation) if web else "",
                unquote(parts.username) if parts.username else None,
                unquote(parts.password) if parts.password else None,
                query=quote(parts.query, string.punctuation) if web else "",
            )
    except ValueError:
        pass
    raise InputError(
        f'"{url.rpartition("@")[2].partition("?")[0]}" is not a broker\'s URL',
        "Write it like mqtt://host:1883. The schemes are mqtt, mqtts, ws and wss.",
    )


def parse_proxy(url: str, flag: str) -> Proxy:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme == "http" and parts.hostname and "@" not in "".join(parts[2:]):
            login = f"{parts.username}:{parts.password or ''}" if parts.username else ""
            return Proxy(parts.hostname.encode("idna").decode(), parts.port or 80, unquote(login))
    raise InputError(
        f"{flag} is not an HTTP proxy's URL",
        "Write it like http://USER:PASSWORD@HOST:3128, with #, / and ? percent-encoded.",
    )


def parse_header(text: str, flag: str) -> tuple[str, str]:
    if found := re.fullmatch(r"([\w-]+): *([ -~]*)", text.strip(), re.ASCII):
        return found[1], found[2]
    raise InputError(f"{flag} is not a header", 'Write it in ASCII, like "X-Token: abc".')


def parse_address(text: str, flag: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port and not parts.path and not parts.username:
            host = parts.hostname.encode("idna").decode()
            if all(c.isalnum() or c in ".-_:" for c in host):
                return host, parts.port
    except ValueError:
        pass
    raise InputError(f'{flag} "{text}" is not an address', "Write HOST:PORT, like 127.0.0.1:1883.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
