"""A bucket that cannot hold a run is refused with one clear message, and no message shows a credential."""

import dataclasses
import errno
import json
import os
import subprocess
import sys

import pytest
from support.faulty_proxy import FaultyProxy
from support.launching import write_script

from safelaunch import reading
from safelaunch.errors import NodeError, UsageError
from safelaunch.launcher.bucket.aws_settings import aws_settings
from safelaunch.launcher.bucket.check import check_bucket
from safelaunch.launcher.bucket.replies import failure
from safelaunch.launcher.bucket.storage import BucketStorage


def check(place, writing=True):
    check_bucket(place.storage(), place.path, writing)


def test_a_good_bucket_passes_through_faults_and_keeps_nothing_of_the_check(bucket):
    with FaultyProxy(bucket, rate=0.3) as proxy:
        for _ in range(3):
            check(bucket.through(proxy))
    assert len(proxy.struck) > 3 and bucket.names() == []


@pytest.mark.parametrize(
    ("change", "said"),
    [({"bucket": "absent"}, "no such bucket"), ({"secret": "hush"}, "secret key is wrong"), ({"key": "hush"}, "know")],
)
def test_wrong_settings(bucket, change, said):
    for _ in range(2):  # the first must not have made the bucket
        with pytest.raises(UsageError, match=said) as caught:
            check(dataclasses.replace(bucket, **change))
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("header", "fault", "said"),
    [
        ("if-none-match", "blind", "ignores conditional writes .If-None-Match"),
        ("if-match", "blind", "ignores conditional writes .If-Match"),
        ("if-none-match", "501", "does not implement conditional writes"),
        ("if-none-match", "403", "cannot write to s3://runs/"),
    ],
)
def test_a_server_that_cannot_hold_a_run_can_still_be_read(bucket, header, fault, said):
    with FaultyProxy(bucket) as proxy:
        proxy.rule = lambda request: fault if header in request.headers else None
        with pytest.raises(UsageError, match=said):
            check(bucket.through(proxy))
        check(bucket.through(proxy), writing=False)
    assert bucket.names() == []


@pytest.mark.parametrize(("fault", "said"), [("503", "status 503"), ("reset", "connection broke")])
def test_a_server_that_is_down_is_no_fault_of_the_settings(bucket, monkeypatch, fault, said):
    monkeypatch.setattr(reading, "RETRY_SECONDS", 0.1)
    with FaultyProxy(bucket) as proxy, pytest.raises(NodeError, match=said):
        proxy.outage(fault)
        check(bucket.through(proxy))


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("AWS_ENDPOINT_URL", "http://user:hush@{address}", "no user, password"),
        ("AWS_ENDPOINT_URL", "{address}", "must be a URL"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:hush", "must be a URL"),
        ("AWS_ENDPOINT_URL", "https://{address}", "does not speak TLS"),
        ("AWS_SECRET_ACCESS_KEY", "hush\n", "AWS_SECRET_ACCESS_KEY has a line break"),
        ("AWS_SECRET_ACCESS_KEY", "", "AWS_SECRET_ACCESS_KEY is missing"),
        ("AWS_REGION", "us-east-1\n", "region"),
        ("AWS_PROFILE", "absent", "AWS_PROFILE names absent"),
        ("AWS_CA_BUNDLE", "/absent", "cannot read the CA bundle"),
        ("AWS_UNSIGNED_PAYLOAD", "hush", "AWS_UNSIGNED_PAYLOAD"),
    ],
)
def test_a_bad_variable(bucket, monkeypatch, capfd, name, value, said):
    monkeypatch.setenv(name, value.format(address=bucket.endpoint.removeprefix("http://")))
    with pytest.raises(UsageError, match=said) as caught:
        check_bucket(BucketStorage("s3", bucket.bucket), bucket.path)
    assert "hush" not in str(caught.value) and capfd.readouterr().err == ""


def test_a_machine_without_ca_certificates(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with pytest.raises(UsageError, match="has no CA certificates"):
        BucketStorage("s3", bucket.bucket)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UsageError, match=r"safelaunch\[cloud\]"):
        BucketStorage("s3", "runs")


def test_obstore_is_not_imported_before_a_bucket_is_named():
    code = "import sys, safelaunch.launcher.storage.opening; sys.exit('obstore' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_endpoint_for_s3_alone_wins(bucket, monkeypatch):
    with FaultyProxy(bucket) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
        BucketStorage("s3", bucket.bucket).remove_folder(bucket.path / "one/manifest")
    assert {"uploads=" in query for *_, query in proxy.requests} == {True, False}


@pytest.mark.parametrize("kind", ["keys", "program"])
def test_a_profile_gives_the_keys(bucket, monkeypatch, tmp_path, kind):
    printed = json.dumps({"Version": 1, "AccessKeyId": bucket.key, "SecretAccessKey": bucket.secret})
    lines = {
        "keys": f"aws_access_key_id = {bucket.key}\naws_secret_access_key = {bucket.secret}",
        "program": f"credential_process = cat {write_script(tmp_path, printed, 'printed')}",
    }[kind]
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write_script(tmp_path, f"[profile lab]\n{lines}\n", "config")))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", bucket.endpoint)  # so that not even a bug could ask elsewhere
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert aws_settings(os.environ).provider()["access_key_id"] == bucket.key
    check_bucket(storage := BucketStorage("s3", bucket.bucket), bucket.path)
    assert bucket.key in storage.connection.signed("GET", "?uploads=&prefix=a", "b")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[profile lab]\nregion = eu-west-1", "has no credentials"),
        ("[profile lab]\nsso_session = work", "takes botocore"),
        ("[profile lab]\naws_access_key_id = hush", "aws_secret_access_key in the AWS profile lab is missing"),
        ("aws_secret_access_key = hush", "not in the INI format"),
    ],
)
def test_a_profile_that_will_not_do_is_never_passed_over(monkeypatch, tmp_path, text, said):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    files = {"AWS_CONFIG_FILE": str(write_script(tmp_path, text, "config")), "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with pytest.raises(UsageError, match=said) as caught:
        aws_settings({"AWS_PROFILE": "lab", **files})
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("Error performing PUT http://metadata.invalid/latest/api/token in 1s - HTTP error", errno.ENOKEY),
        ("Error performing GET https://s3.invalid/a in 1s - Received redirect without LOCATION", errno.EINVAL),
        ("Error performing GET https://s3.invalid/redirect-certificate in 1s - HTTP error", errno.EIO),
    ],
)
def test_failures_that_no_test_server_gives(text, number):
    assert failure("GenericError", text).errno == number
