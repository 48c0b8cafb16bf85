"""The AWS settings that obstore does not read by itself: profiles, and their keys, region and endpoint."""

from __future__ import annotations

import configparser
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from importlib import import_module
from typing import Any

from safelaunch.errors import UsageError

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_KEY, _SECRET, _TOKEN = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
_COMPUTED = ("role_arn", "credential_process", "sso_session", "sso_start_url", "login_session")
_ASK_AGAIN = timedelta(minutes=8)  # obstore asks 5 minutes early, and botocore's keys last at least 10


@dataclass(frozen=True)
class AwsSettings:
    endpoint: str | None
    region: str | None
    certificates: str | None  # a file's name
    provider: Callable[[], dict[str, Any]] | None = field(repr=False)  # None leaves the credentials to obstore


def aws_settings(environment: Mapping[str, str]) -> AwsSettings:
    """As in AWS's own tools, variables win over the profile. Raises UsageError."""
    named = environment.get("AWS_PROFILE") or environment.get("AWS_DEFAULT_PROFILE")
    profile = _read_profile(environment, named or "default")
    if named and profile is None:
        raise UsageError(f"AWS_PROFILE names {named}, and no AWS configuration file on this machine has that profile")
    profile = profile or {}

    def first(variables: tuple[str, ...], setting: str) -> str | None:
        return next(filter(None, map(environment.get, variables)), profile.get(setting))

    return AwsSettings(
        first(ENDPOINT_VARIABLES, "endpoint_url"),
        first(("AWS_REGION", "AWS_DEFAULT_REGION"), "region"),
        first(("AWS_CA_BUNDLE",), "ca_bundle"),
        _provider(environment, named, profile),
    )


def _read_profile(environment: Mapping[str, str], name: str) -> dict[str, str] | None:
    found: dict[str, str] | None = None
    for variable, default, sections in (
        ("AWS_CONFIG_FILE", "~/.aws/config", [f"profile {name}", *[name] * (name == "default")]),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", [name]),
    ):
        path, parser = os.path.expanduser(environment.get(variable, default)), configparser.RawConfigParser()
        try:
            with open(path, encoding="utf-8") as file:
                parser.read_file(file)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, configparser.Error) as error:  # the parser's text quotes the line
            why = error.strerror if isinstance(error, OSError) else "it is not in the INI format"
            raise UsageError(f"cannot read {path}: {why}") from None
        for section in filter(parser.has_section, sections):
            found = (found or {}) | dict(parser.items(section))
    return found


def _provider(
    environment: Mapping[str, str], named: str | None, profile: Mapping[str, str]
) -> Callable[[], dict[str, Any]] | None:
    given = {name: environment[name.upper()] for name in (_KEY, _SECRET, _TOKEN) if name.upper() in environment}
    if given:
        _check_keys(given, str.upper)
        return None
    if "AWS_WEB_IDENTITY_TOKEN_FILE" in environment and not named:
        return None
    name = named or "default"
    if any(setting in profile for setting in _COMPUTED):
        return _through_botocore(name)
    if _KEY in profile or _SECRET in profile:
        _check_keys(profile, lambda setting: f"{setting} in the AWS profile {name}")
        keys = {"access_key_id": profile[_KEY], "secret_access_key": profile[_SECRET], "token": profile.get(_TOKEN)}
        return lambda: {**keys, "expires_at": None}
    if named:
        raise UsageError(f"the AWS profile {name} has no credentials; to use this machine's role, unset AWS_PROFILE")
    return None


def _check_keys(keys: Mapping[str, str], describe: Callable[[str], str]) -> None:
    for name in (_KEY, _SECRET, _TOKEN):
        if not (value := keys.get(name, "")) and name != _TOKEN:
            raise UsageError(f"{describe(name)} is missing or empty, though other parts of a key are given")
        if not (value.isascii() and value.isprintable()) or value != value.strip():
            raise UsageError(f"{describe(name)} has a line break, a space at an end, or a character that is not ASCII")


def _through_botocore(name: str) -> Callable[[], dict[str, Any]]:
    try:
        session = import_module("botocore.session").Session(profile=name)
    except ImportError:
        raise UsageError(
            f"the AWS profile {name} gets its keys from a role, a program or a login, which takes botocore; "
            "install that, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from None

    def provide() -> dict[str, Any]:
        keys, expiry = session.get_credentials().get_frozen_credentials(), datetime.now(timezone.utc) + _ASK_AGAIN
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    try:
        provide()
    except Exception as error:  # its text may hold what the program printed
        raise UsageError(
            f"the AWS profile {name} gives no keys ({type(error).__name__}); `aws sts get-caller-identity` says why"
        ) from None
    return provide
