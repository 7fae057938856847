"""Certificates, keys and authorities, for both ends of a TLS connection."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from baton.errors import SetupError


class Tls(NamedTuple):
    """A server's side. With an authority, each client must show a certificate that it signed."""

    context: ssl.SSLContext
    certificate_path: Path
    key_path: Path
    authority_path: Path | None


def load_tls(certificate_file: str | None, key_file: str | None, authority_file: str | None = None) -> Tls | None:
    if certificate_file is None and key_file is None:
        if authority_file is not None:
            raise SetupError("--ssl-ca-certs checks clients over TLS; give --ssl-certfile and --ssl-keyfile too")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    paths = _load_pair(context, certificate_file, key_file, "--ssl-certfile", "--ssl-keyfile")
    if authority_file is None:
        return Tls(context, *paths, None)
    context.verify_mode = ssl.CERT_REQUIRED
    return Tls(context, *paths, _trust(context, authority_file, "--ssl-ca-certs"))


def load_client_tls(
    certificate_file: str | None, key_file: str | None, authority_files: tuple[str, ...]
) -> ssl.SSLContext | None:
    """The authorities are trusted as well as the system's, as in SGLang."""
    has_pair = certificate_file is not None or key_file is not None
    if not has_pair and not authority_files:
        return None
    context = ssl.create_default_context()
    if has_pair:
        _load_pair(context, certificate_file, key_file, "--client-cert-path", "--client-key-path")
    for authority_file in authority_files:
        _trust(context, authority_file, "--ca-cert-paths")
    return context


def require_https(url: str) -> None:
    """For a client that was given certificates, which a plain connection would leave unused."""
    if not url.lower().startswith("https://"):
        raise SetupError(f"{url!r} has no TLS for --client-cert-path or --ca-cert-paths; give an https:// URL")


def _load_pair(
    context: ssl.SSLContext, certificate_file: str | None, key_file: str | None, certificate_flag: str, key_flag: str
) -> tuple[Path, Path]:
    if certificate_file is None or key_file is None:
        raise SetupError(f"{certificate_flag} and {key_flag} go together; give both, even if they are one file")

    def refuse_password() -> NoReturn:
        raise SetupError(f"{key_file} has a password; give {key_flag} a copy without, from `openssl pkey`")

    paths = _readable(certificate_file, certificate_flag), _readable(key_file, key_flag)
    try:
        context.load_cert_chain(*paths, refuse_password)
    except ssl.SSLError as error:
        raise SetupError(
            f"{certificate_file} and {key_file} are not a certificate and its key ({error.reason or 'not PEM'}); "
            f"give {certificate_flag} and {key_flag} a matching pair in PEM"
        ) from None
    return paths


def _trust(context: ssl.SSLContext, authority_file: str, flag: str) -> Path:
    try:
        context.load_verify_locations(path := _readable(authority_file, flag))
    except ssl.SSLError:
        raise SetupError(f"{authority_file} holds no certificate; give {flag} an authority's, in PEM") from None
    return path


def _readable(file: str, flag: str) -> Path:
    """OpenSSL's own error names no file."""
    try:
        (path := Path(file).expanduser()).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file!r}: {error.strerror}; check {flag}") from None
    return path
