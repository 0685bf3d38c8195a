"""The directory that scripts/wheels builds, in a root that has only a shell, a Python and fusermount3."""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from support.live import need_fuse

TOP = Path(__file__).parents[2]
WHEELS = TOP / "dist/wheels"
PROGRAMS = "bash cat dirname env fusermount3 grep ls mktemp rm sh tail tee"
MANYLINUX = (
    "libdl.so.2 libgcc_s.so.1 libm.so.6 libpthread.so.0 libresolv.so.2 librt.so.1 libstdc++.so.6 libutil.so.1"
)
"""What a manylinux wheel may expect beside libc."""
NOBODY = 65534

# Root's part. The namespaces have no network, and take every mount with them.
ENTER = """
mount --bind "$root" "$root" && cd "$root"
mount -t tmpfs tmpfs dev && mknod -m 666 dev/fuse c 10 229 && mknod -m 666 dev/null c 1 3
ln -s /proc/self/fd dev/fd
mount -t proc proc proc
mount --bind -o ro "$python" python
mount --bind -o ro "$wheels" wheels
exec chroot --userspec=65534:65534 . env -i PATH=/python/bin:/usr/bin HOME=/tmp bash -ec "$script"
"""
USER = """
if command -v cc gcc c++ clang pkg-config; then exit 1; fi
/wheels/install /tmp/ckptfs
export PATH=/tmp/ckptfs/bin:$PATH
python -W error::RuntimeWarning -c 'import ckptfs.remote.clouds.gcs, ckptfs.remote.clouds.azure
import azure.identity, psycopg, pyfuse3
print(open("/proc/self/maps").read())' | grep libfuse
CKPTFS_DEMO_READY=1 /scripts/demo
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WHEELS.exists(), reason="needs dist/wheels, which scripts/wheels builds"),
]


def copy_in(root, path):
    (target := root / str(path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, target)


def make_root(root):
    for name in ("dev", "etc", "proc", "python", "tmp", "wheels", "usr/bin"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "bin").symlink_to("usr/bin")
    (root / "etc/passwd").write_text(f"nobody:x:{NOBODY}:{NOBODY}::/tmp:/bin/sh\n")
    (root / "etc/mtab").symlink_to("/proc/self/mounts")
    for program in map(shutil.which, PROGRAMS.split()):
        shutil.copy(program, root / "usr/bin")
        for library in re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True)):
            copy_in(root, library)
    (libc,) = root.rglob("libc.so.6")
    for name in MANYLINUX.split():
        copy_in(root, Path("/", libc.relative_to(root)).with_name(name))
    shutil.copytree(TOP / "examples", root / "examples")
    shutil.copytree(TOP / "scripts", root / "scripts")


def test_pyfuse3_carries_libfuse_and_its_licence():
    wheels = list(WHEELS.glob("pyfuse3-*manylinux*.whl"))
    assert wheels
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            assert any(name.startswith("pyfuse3.libs/libfuse3") for name in wheel.namelist())
            texts = [wheel.read(name) for name in wheel.namelist() if "/licenses/libfuse/" in name]
        assert any(b"GNU LESSER GENERAL PUBLIC LICENSE" in text for text in texts)


@pytest.mark.timeout(600)
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make the other root")
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_a_user_installs_them_and_runs_the_demo(version, tmp_path):
    need_fuse()
    make_root(root := tmp_path / "root")
    python = TOP / ".tools/wheels" / version
    assert not [*root.rglob("*fuse*.h"), *root.rglob("libfuse*"), *python.rglob("libfuse*")]
    env = {"root": root, "python": python, "wheels": WHEELS, "script": USER, "PATH": os.environ["PATH"]}
    command = ["unshare", "--mount", "--net", "--pid", "--kill-child", "sh", "-ec", ENTER]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "/pyfuse3.libs/libfuse3" in done.stdout and "bit-identical" in done.stdout
