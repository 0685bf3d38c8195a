"""Many files at once, through `import` and `restore`."""

import resource
from functools import partial

from support.dataplane import noise
from support.mounts import ckptfs, tree_of


def test_small_files_share_requests_and_damage_is_laid_at_the_right_one(proxy, tmp_path):
    source, remote = tmp_path / "source", ("--remote", proxy.url)
    source.mkdir()
    for number in range(200):
        (source / f"{number}.dat").write_bytes(noise(number * 50, number))
    ckptfs("import", source, "run", *remote, env=proxy.env)
    proxy.requests.clear()
    ckptfs("restore", "run", tmp_path / "back", *remote, env=proxy.env)
    assert tree_of(tmp_path / "back") == tree_of(source)
    assert len(proxy.seen("GET", "packs/")) <= 4

    few_descriptors = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    ckptfs("restore", "run", tmp_path / "tight", *remote, env=proxy.env, preexec_fn=few_descriptors)
    assert tree_of(tmp_path / "tight") == tree_of(source)

    content = (source / "77.dat").read_bytes()
    for key in proxy.bucket.objects():
        if key.startswith("packs/"):
            proxy.bucket.write(key, proxy.bucket.read(key).replace(content, content[::-1]))
    failed = ckptfs("restore", "run", tmp_path / "again", *remote, env=proxy.env, code=1)
    assert "run/77.dat could not be fetched" in failed.stderr
    assert not (tmp_path / "again").exists()
