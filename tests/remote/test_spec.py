import pytest

from ckptfs.errors import UsageError
from ckptfs.remote import RemoteSpec


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("s3://bucket", "s3://bucket"),
        (" S3://bucket//a/b/ ", "s3://bucket/a/b"),
        ("s3://bucket/me@lab/12:30", "s3://bucket/me@lab/12:30"),
        ("GS://my_bucket.lab//a/b/", "gs://my_bucket.lab/a/b"),
        ("az://runs/a b/", "az://runs/a b"),
        ("file:///mnt/my%20runs/", "/mnt/my runs"),
        ("~/runs", "/home/me/runs"),
        ("usr/../a:b", "/a:b"),
    ],
)
def test_one_spelling(given, url, monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/home/me")
    assert RemoteSpec(given).url == url


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        ("", {}, "empty"),
        ("s3://", {}, "bucket's name"),
        ("s3://localhost:9000/bucket", {}, "AWS_ENDPOINT_URL"),
        ("s3:/bucket", {}, "mistyped"),
        ("s3//bucket", {}, "mistyped"),
        ("server:/export", {}, "mistyped"),
        ("s3://bucket/a/../b", {}, "prefix"),
        ("s3://key:hunter2@bucket/x", {}, "credentials"),
        ("s3://key:hunter2/more@bucket/x", {}, "credentials"),
        ("s3://bucket/x?secret=hunter2", {}, "options"),
        ("https://key:hunter2@localhost/x", {}, "cannot start with https"),
        ("gs://Bucket/x", {}, "lower case"),
        ("gs:/bucket", {}, "mistyped"),
        ("gcs://bucket", {}, "gs://bucket/prefix"),
        ("gs://bucket", {"storage_class": "standard_ia"}, "NEARLINE"),
        ("gs://bucket", {"kms_key": "alias/hunter2"}, "full name"),
        ("gs://bucket", {"profile": "x"}, "only to S3"),
        ("az://me.blob.core.windows.net/runs", {}, "AZURE_STORAGE_ACCOUNT"),
        ("az://runs@me.dfs.core.windows.net/x", {}, "AZURE_STORAGE_ACCOUNT"),
        ("az://runs/x?sig=hunter2", {}, "options"),
        ("az://runs/v1./x", {}, "ends in a dot"),
        ("az://runs", {"endpoint": "https://localhost?sig=hunter2"}, "credentials"),
        ("az://runs", {"storage_class": "archive"}, "resume"),
        ("file://runs", {}, "absolute"),
        ("/runs", {"profile": "x"}, "only to S3"),
        ("s3://bucket", {"endpoint": "http://key:hunter2@localhost"}, "credentials"),
        ("s3://bucket", {"endpoint": "localhost:9000"}, "not a URL"),
        ("s3://bucket", {"storage_class": "glacier"}, "offline"),
        ("s3://bucket", {"encryption": "hunter2"}, "AES256"),
        ("s3://bucket", {"encryption": "aes256", "kms_key": "k"}, "kms_key"),
    ],
)
def test_refusals_name_the_cause_and_no_secret(url, options, expected):
    with pytest.raises(UsageError, match=expected) as caught:
        RemoteSpec(url, **options)
    assert "hunter2" not in str(caught.value)
