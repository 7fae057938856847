"""A server's certificate and key."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from baton.errors import SetupError


class Tls(NamedTuple):
    context: ssl.SSLContext
    certificate_path: Path
    key_path: Path


def load_tls(certificate_file: str | None, key_file: str | None) -> Tls | None:
    if certificate_file is None and key_file is None:
        return None
    if certificate_file is None or key_file is None:
        raise SetupError("--ssl-certfile and --ssl-keyfile go together; give both, even if they are one file")

    def refuse_password() -> NoReturn:
        raise SetupError(f"{key_file} has a password; give --ssl-keyfile a copy without, from `openssl pkey`")

    paths = Path(certificate_file).expanduser(), Path(key_file).expanduser()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        for path in paths:  # OpenSSL's own error names no file
            path.read_bytes()
        context.load_cert_chain(*paths, refuse_password)
    except ssl.SSLError as error:
        raise SetupError(
            f"{certificate_file} and {key_file} are not a certificate and its key ({error.reason or 'not PEM'}); "
            "give --ssl-certfile and --ssl-keyfile a matching pair in PEM"
        ) from None
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}; check the path for TLS") from None
    return Tls(context, *paths)
