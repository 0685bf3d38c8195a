"""Servers and proxies that answer otherwise than AWS does, and the options that they need."""

import re
from urllib.parse import parse_qs

import pytest
from support.live import noise
from support.mounts import ckptfs

from ckptfs.config.settings import load_settings
from ckptfs.errors import Damaged, Unreachable, UsageError
from ckptfs.remote import AlreadyExists, RemoteSpec, open_remote

DATA = noise(5000)
ERROR = b'<?xml version="1.0"?><Error><Code>InternalError</Code></Error>'
PAGE = b"<html><body>Sign in" + b"." * 9000 + b"</body></html>"
NOT_THE_OBJECT = {
    "an error": ERROR,
    "a page that is as long as the range": PAGE,
    "JSON": b'{"error": "busy"}',
    "nothing": lambda *_: (200, {}, b""),
    "a page with an ETag": lambda *_: (200, {"ETag": '"5f-1"'}, PAGE),
    "an error under the object's headers": lambda status, headers, _: (status, headers, ERROR),
    "a bare 404": lambda *_: (404, {}, b"no route"),
    "a gateway's 404": (404, "NotFound"),
}


def test_an_answer_that_is_not_the_object_is_a_passing_fault(proxy):
    remote = open_remote(RemoteSpec(proxy.url), retry_timeout=0)
    remote.put("k", DATA)
    for fault in NOT_THE_OBJECT.values():
        for part in ((100, 1000), (0, 10), (100,), ()):
            proxy.inject(fault, method="GET")
            with pytest.raises(Unreachable):
                remote.get("k", *part)
    for shifted in ("bytes 101-1100/5000", "bytes 0-999/5000"):
        proxy.inject(
            lambda status, headers, data, to=shifted: (status, headers | {"Content-Range": to}, data)
        )
        with pytest.raises(Unreachable):
            remote.get("k", 100, 1000)


def test_a_server_that_ignores_ranges_works_and_its_damage_is_still_damage(proxy):
    remote = open_remote(RemoteSpec(proxy.url), retry_timeout=0)
    remote.put("page", PAGE)
    assert remote.get("page") == PAGE
    remote.put("k", DATA)
    proxy.inject(lambda *_: (200, {"ETag": '"1"'}, DATA), times=2, method="GET")
    assert remote.get("k", 100, 1000) == DATA[100:1100]
    with pytest.raises(Damaged):
        remote.get("k", 4500, 1000)


def test_a_page_in_answer_to_a_claim_does_not_remove_the_other_writers(proxy):
    proxy.bucket.write("epochs/1", b"theirs")
    proxy.inject(PAGE, method="PUT")
    with pytest.raises(AlreadyExists):
        open_remote(RemoteSpec(proxy.url)).put("epochs/1", b"ours", exclusive=True)


def list_as(proxy, pages, *, refuses=False):
    """Have the proxy answer listings with these pages of keys, whatever StartAfter says."""

    def answer(*_):
        query = parse_qs(proxy.requests[-1].query)
        if refuses and "start-after" in query:
            return 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
        following = int(query.get("continuation-token", [0])[0]) + 1
        items = "".join(
            f"<Contents><Key>{proxy.bucket.prefix}/{key}</Key><Size>1</Size>"
            "<LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
            for key in pages[following - 1]
        )
        more = f"<IsTruncated>{str(following < len(pages)).lower()}</IsTruncated>"
        token = f"<NextContinuationToken>{following}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{more}{token}{items}</ListBucketResult>".encode()

    proxy.inject(answer, times=99)
    remote = open_remote(RemoteSpec(proxy.url))
    return lambda after="": "".join(each.key for each in remote.list("", after))


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize("pages", [["ab", "", "bcde"], ["eb", "da", "c"]])
def test_listings_are_whole_and_sorted_without_the_servers_help(proxy, pages, refuses):
    listed = list_as(proxy, pages, refuses=refuses)
    assert [listed("b"), listed(), listed("d")] == ["cde", "abcde", "e"]


def test_disorder_that_only_a_later_page_shows_is_an_error(proxy):
    with pytest.raises(UsageError, match="out of order"):
        list_as(proxy, ["cd", "ab"])()


def test_a_directory_bucket_is_refused_before_any_request(proxy, tmp_path):
    proxy.inject(501, times=99)
    (tmp_path / "file").write_bytes(b"1")
    place = ("--store", tmp_path / "store", "--remote", "s3://ckpt--use1-az4--x-s3/run7")
    assert "directory bucket" in ckptfs("import", tmp_path / "file", *place, code=2).stderr
    assert not proxy.requests


def first_request(proxy, tmp_path, options=""):
    (tmp_path / "config.toml").write_text(f'[[remote]]\nurl = "{proxy.url}"\n{options}')
    proxy.inject(403)
    with pytest.raises(UsageError, match="denies"):
        open_remote(load_settings(tmp_path / "config.toml", {}).remotes[0]).get("k")
    return proxy.requests[-1].headers


def test_the_region_is_the_remotes_and_then_the_variables(proxy, tmp_path, monkeypatch):
    def region(options=""):
        return re.search(r"/([^/]+)/s3/", first_request(proxy, tmp_path, options)["authorization"])[1]

    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert region() == "eu-north-1"
    assert region('region = "US-EAST-04A"') == "US-EAST-04A"
    (tmp_path / "aws").write_text(
        "[profile far]\nregion=auto\naws_access_key_id=a\naws_secret_access_key=b\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    assert region('profile = "far"') == "auto"


def test_the_bucket_goes_in_the_host_name_when_asked(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.endpoint)  # So no name is looked up.
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{(host := f'localhost:{proxy.server_port}')}")
    assert first_request(proxy, tmp_path)["host"] == host
    assert first_request(proxy, tmp_path, 'addressing = "Virtual"')["host"] == f"{proxy.bucket.name}.{host}"


@pytest.mark.parametrize(("option", "value"), [("region", "eu west"), ("addressing", "dns")])
def test_a_malformed_option_is_named(option, value):
    with pytest.raises(UsageError, match=option):
        RemoteSpec("s3://bucket", **{option: value})
