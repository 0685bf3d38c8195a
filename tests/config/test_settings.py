import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from ckptfs.config.retention import Policy
from ckptfs.config.settings import CustomLayout, Settings, load_settings
from ckptfs.errors import UsageError
from ckptfs.remote import RemoteSpec

DOCS = Path(__file__).parents[2] / "docs/reference"
SAMPLE = r"""# Café
hot_size = "500GB"
allow_other = true

[[remote]]
url = "s3://team/run7"
bandwidth = "50MB/s"

[[remote]]
url = "/mnt/nfs/run7"

[[retention]]
path = "sweeps/*"
keep_last = 3

[[layout]]
name = "mine"
pattern = 'step-(\d+)'
required = ["*.bin"]
"""
MEANING = Settings(
    hot_size=500 * 10**9,
    allow_other=True,
    remotes=(RemoteSpec("s3://team/run7", bandwidth=50 * 10**6), RemoteSpec("/mnt/nfs/run7")),
    retention=(Policy("sweeps/*", keep_last=3),),
    layouts=(CustomLayout("mine", r"step-(\d+)", ("*.bin",)),),
)


@pytest.fixture
def load(tmp_path):
    def load(content, environ=None, **flags):
        path = tmp_path / "config.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, flags, environ or {})

    return load


def test_no_file_means_the_defaults(tmp_path):
    assert load_settings(tmp_path / "absent" / "config.toml", {}, {}) == Settings()


def test_the_file_reads_the_same_however_it_was_saved(load):
    variants = [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("_", "-"),
        SAMPLE.replace(" = ", "\xa0=\xa0"),
        SAMPLE.replace("hot_size", "HOT_SIZE").replace("[[remote]]", "[[remotes]]"),
        SAMPLE.replace("[[retention]]", "[retention]").replace("true", '"yes"').replace("= 3", '= "3"'),
        *(
            SAMPLE.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
    ]
    for variant in variants:
        assert load(variant) == MEANING


def test_a_flag_beats_a_variable_beats_the_file(load):
    environ = {"CKPTFS_HOT_SIZE": "2GB", "CKPTFS_ALLOW_OTHER": "", "CKPTFS_GRACE": "5min"}
    assert load(SAMPLE, environ, hot_size="1GB").hot_size == 10**9
    from_variable = load(SAMPLE, environ, hot_size=None, remote=(), store="not a setting")
    assert (from_variable.hot_size, from_variable.allow_other) == (2 * 10**9, True)
    assert from_variable.remotes == MEANING.remotes
    switched_off = load(SAMPLE, environ, allow_other=False, grace=0)
    assert (switched_off.allow_other, switched_off.grace) == (False, 0)


def test_a_remote_named_by_url_keeps_its_options(load):
    expected = (RemoteSpec("/other"), MEANING.remotes[0])
    assert load(SAMPLE, remote=("/other", "s3://team/run7/")).remotes == expected
    assert load(SAMPLE, {"CKPTFS_REMOTE": "/other, s3://team/run7"}).remotes == expected


def test_a_relative_remote_starts_where_it_was_written(load, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    assert load('remote = "a"').remotes == (RemoteSpec(f"{tmp_path}/a"),)
    assert load('remote = ["/a", "/b"]').remotes == (RemoteSpec("/a"), RemoteSpec("/b"))
    assert load("", remote="a").remotes == (RemoteSpec("/a"),)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('hotsize = "1GB"', "Did you mean hot_size"),
        ("[[retension]]\nkeep_last = 1", "Did you mean retention"),
        ("[[retention]]\nkeep_lats = 1", "retention 1: .*Did you mean keep_last"),
        ("[[retention]]\nkeep_last = 0", "no rule"),
        ("[[retention]]\nkeep_within = 1.5", "no unit. Write 1.5h or 1.5d"),
        ("retention = 3", r"\[\[retention\]\]"),
        ('[[remote]]\nurl = "/a"\nhot_size = "1GB"', "Move it above"),
        ('[[remote]]\nurl = "/a"\nsecret_key = "hunter2"', "no key 'secret_key'"),
        ("[[remote]]\nbandwidth = 1", "no url"),
        ('remote = "s3://me:hunter2@bucket"', "credentials"),
        ("remote = s3://me:hunter2@bucket", "line 1.*Quote"),
        ('remote = ["/a", "/a/"]', "twice"),
        ('remote = ["/a/b", "/a"]', "inside"),
        ("hot_size = 1\nhot-size = 2", "twice"),
        ("hot_size = \u201c1GB\u201d", "curly"),
        ("```toml\nthreads = 1\n```", "```"),
        ('remote = "/caf\xe9"'.encode("cp1252"), "UTF-8"),
        ('hot_size = "lots"', "hot_size: 'lots' is not a size"),
        ("threads = 0", "threads: .*from 1"),
        ("lease_time = 0", "above zero"),
        ("memory = 256", "1MiB"),
        ('accel = "gpu"', "cpu, cuda, auto"),
        ("takeover = true", "--takeover"),
        ('[[layout]]\nname = "x"\npattern = "("', "regular expression"),
        ('[[layout]]\nname = "x"', "no pattern"),
        pytest.param("a = " + "[" * 5000, "nested", id="deep"),
        pytest.param("#" * (2 << 20), "too large", id="large"),
    ],
)
def test_a_mistake_names_the_file_and_the_cure(load, content, expected):
    with pytest.raises(UsageError, match=f"config.toml: .*{expected}") as caught:
        load(content, hot_size="1GB")
    assert "hunter2" not in str(caught.value)


def test_a_mistake_names_the_flag_or_the_variable(load):
    with pytest.raises(UsageError, match=r"^--hot-size: "):
        load("", hot_size="lots")
    with pytest.raises(UsageError, match=r"^CKPTFS_READ_ONLY: "):
        load("", {"CKPTFS_READ_ONLY": "perhaps"})


def test_the_docs_name_every_key_and_their_examples_load(load):
    text = (DOCS / "configuration.md").read_text() + (DOCS / "remotes.md").read_text()
    keys = {each.name for kind in (Settings, Policy, RemoteSpec, CustomLayout) for each in fields(kind)}
    assert {key for key in keys if f"`{key}`" not in text} == {
        "remotes",
        "layouts",
        "given",
        "origins",
        "of_volume",
    }
    examples = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        assert load(example) != Settings()


def test_reading_settings_does_not_import_boto3():
    code = "import sys, ckptfs.config.settings; print('botocore' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False\n"
