"""Converts between the types in `config.py` and command-line flags."""

import argparse
import os
import re
import ssl
from functools import cache
from importlib.util import find_spec
from typing import Any

import msgspec
from msgspec import inspect

from baton.config import (
    AccessConfig,
    ClientTlsConfig,
    Config,
    ControlPlaneConfig,
    EngineConfig,
    LogConfig,
    RouterConfig,
    RouterSettings,
    ServerConfig,
    SessionConfig,
    flag_name,
    make_config,
)
from baton.errors import SetupError, install_hint
from baton.runtime.tls import load_client_tls, load_tls

_ALIASES = {
    "model_path": ["--model"],
    "ca_cert_paths": ["--ca-cert-path"],
    "request_timeout_secs": ["--timeout"],
    "enable_hierarchical_cache": ["--enable-hicache"],
    "tp_size": ["--tensor-parallel-size", "--tp"],
    "pp_size": ["--pipeline-parallel-size"],
    "dp_size": ["--data-parallel-size", "--dp"],
    "ep_size": ["--expert-parallel-size", "--ep"],
}
# A storage URL may hold a password.
_SECRETS = ("api_key", "admin_api_key", "cluster_key", "control_plane_api_keys", "hicache_storage_path")
_PARSERS: dict[type, tuple[type, str]] = {
    inspect.IntType: (int, "N"),
    inspect.FloatType: (float, "X"),
    inspect.StrType: (str, "TEXT"),
}


def add_config_flags(parser: argparse.ArgumentParser, title: str, kind: type[Config], **defaults: Any) -> None:
    """Adds a flag for each field, under the field's own topic if it has one, and otherwise under `title`."""
    add_group = cache(parser.add_argument_group)
    described = inspect.type_info(kind)
    assert isinstance(described, inspect.StructType)
    for field in described.fields:
        if flag_name(field.name) in parser._option_string_actions:  # `baton up` gives it to workers and router alike
            continue
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        value_type, text = field.type.type, field.type.extra_json_schema["description"]
        if isinstance(value_type, inspect.UnionType):
            value_type = value_type.types[0]  # the other is None
        default = None if field.required else defaults.get(field.name, field.default)
        options: dict[str, Any] = {
            "default": default,
            "help": f"{text} (default: {default})" if default else text,
        }
        if field.name in _SECRETS:
            variable = _variable_name(field.name)
            options = {"default": os.environ.get(variable) or None, "help": f"{text} (default: ${variable})"}
        if isinstance(value_type, inspect.BoolType):
            options["action"] = argparse.BooleanOptionalAction if default is None else "store_true"
        elif isinstance(value_type, inspect.LiteralType):
            options["choices"] = value_type.values
        elif isinstance(value_type, inspect.VarTupleType):
            options |= {"nargs": "+", "action": "extend", "metavar": "TEXT", "default": []}
        else:
            options["type"], options["metavar"] = _PARSERS[type(value_type)]
        group = add_group((field.type.extra or {}).get("topic") or title)
        if field.name == "model_path":
            group.add_argument("model", nargs="?", metavar="MODEL", help="the same as --model-path")
        group.add_argument(flag_name(field.name), *_ALIASES.get(field.name, ()), **options)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "model", EngineConfig)
    parser.add_argument("--stored-quantization", help=argparse.SUPPRESS)  # SGLang's --quantization awq and the like


def read_config(arguments: argparse.Namespace, kind: type[Config]) -> Config:
    return make_config(kind, {name: getattr(arguments, name) for name in kind.__struct_fields__})


def to_flags(config: msgspec.Struct) -> list[str]:
    flags = []
    for field in msgspec.structs.fields(config):
        flag, given = flag_name(field.name), getattr(config, field.name)
        if given is True:
            flags.append(flag)
        elif given is False:
            flags += [flag_name(f"no_{field.name}")] if field.default is None else []
        elif given is not None and field.name not in _SECRETS:
            flags += [f"{flag}={value}" for value in (given if isinstance(given, tuple) else [given])]
    return flags


def read_access(arguments: argparse.Namespace) -> AccessConfig:
    """Normalizes hosts and origins to the form that browsers send. The name given as --host is allowed too."""
    access = read_config(arguments, AccessConfig)
    hosts, origins = (
        [each.strip().lower() for given in values for each in given.split(",") if each.strip()]
        for values in (access.allowed_hosts, access.allowed_origins)
    )
    return msgspec.structs.replace(
        access,
        allowed_hosts=(arguments.host.lower(), *map(_host_name, hosts)),
        allowed_origins=tuple(map(_origin, origins)),
    )


def _host_name(given: str) -> str:
    if match := re.fullmatch(r"(\*|[\w.-]+?)\.?(:\d+)?", given, re.ASCII):
        return match[1]
    raise SetupError(f"--allowed-hosts has {given!r}; give names such as llm.example.com, or * for all")


def _origin(given: str) -> str:
    if match := re.fullmatch(r"(\*|null|[a-z][\w+.-]*://[\w.:\[\]-]+)/?", given, re.ASCII):
        return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", match[1])
    raise SetupError(f"--allowed-origins has {given!r}; give origins such as https://chat.example.com, or * for all")


def to_environment(*configs: msgspec.Struct) -> dict[str, str]:
    """Secrets reach a child this way, since any user can read a process's flags."""
    values = {name: value for config in configs for name, value in msgspec.structs.asdict(config).items()}
    return {_variable_name(name): value or "" for name, value in values.items() if name in _SECRETS}


def _variable_name(field: str) -> str:
    return f"BATON_{field.upper()}"


def add_server_flags(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    add_config_flags(parser, "server", ServerConfig, **defaults)
    add_config_flags(parser, "logs", LogConfig)
    add_config_flags(parser, "access", AccessConfig)
    add_config_flags(parser, "sessions", SessionConfig)


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    variable = _variable_name("api_key")
    first_key = os.environ.get(variable, "").partition(",")[0]
    parser.add_argument("--api-key", default=first_key or None, help=f"the server's key (default: ${variable})")
    add_config_flags(parser, "TLS", ClientTlsConfig)


def read_client_tls(arguments: argparse.Namespace) -> ssl.SSLContext | None:
    config = read_config(arguments, ClientTlsConfig)
    return load_client_tls(config.client_cert_path, config.client_key_path, config.ca_cert_paths)


def add_router_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "routing", RouterConfig)
    add_server_flags(parser)
    add_config_flags(parser, "control plane", ControlPlaneConfig)


def _read_control_plane(arguments: argparse.Namespace) -> ControlPlaneConfig:
    """Commas separate the keys' entries, as in --api-key. In the variable, line ends do too."""
    in_flag = [entry.strip() for given in arguments.control_plane_api_keys for entry in given.split(",")]
    in_variable = re.split(r"[,\n]", os.environ.get(_variable_name("control_plane_api_keys"), ""))
    keys = in_flag or list(filter(None, map(str.strip, in_variable)))
    config = read_config(argparse.Namespace(**vars(arguments) | {"control_plane_api_keys": keys}), ControlPlaneConfig)
    if config.jwt_issuer and not (find_spec("jwt") and find_spec("cryptography")):
        raise SetupError(f"--jwt-issuer needs the jwt extra; {install_hint('jwt')}")
    own_keys = {*(arguments.api_key or "").split(","), arguments.admin_api_key}
    if shared := [key.id for key in config.keys if key.secret in own_keys]:
        raise SetupError(f"the control-plane key {shared[0]!r} is also --api-key or --admin-api-key; give it its own")
    return config


def _check_mcp_file(path: str) -> None:
    """The router reads it again, but under `up` only after the model has been downloaded."""
    from baton.router.mcp.config_file import read_servers

    if not find_spec("mcp"):
        raise SetupError(f"--mcp-config-path needs the mcp extra; {install_hint('mcp')}")
    read_servers(path)


def read_router_settings(arguments: argparse.Namespace, worker_tls: ssl.SSLContext | None = None) -> RouterSettings:
    server = read_config(arguments, ServerConfig)
    if arguments.mcp_config_path is not None:
        _check_mcp_file(arguments.mcp_config_path)
    return RouterSettings(
        read_config(arguments, RouterConfig),
        read_access(arguments),
        read_config(arguments, SessionConfig),
        server.drain_timeout,
        _read_control_plane(arguments),
        load_tls(server.ssl_certfile, server.ssl_keyfile, server.ssl_ca_certs),
        worker_tls,
    )
