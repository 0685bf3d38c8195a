import errno
import os
from concurrent.futures import ThreadPoolExecutor

from support.dataplane import MIB, noise
from support.live import live, opened, refused
from support.proxy import Gate


def test_a_range_that_fails_does_not_fail_the_reader_of_another(proxy, tmp_path):
    def pack_at(offset):
        chunks = mount.catalog.chunks
        hash = next(each.hash for each in chunks.extents(mount.version(file).id) if each.end > offset)
        return chunks.locate([hash])[hash].pack

    data, flags = noise(40 * MIB), os.O_RDONLY | os.O_DIRECT
    with ThreadPoolExecutor(1) as pool, live(tmp_path, remote=proxy.url) as mount:
        (file := mount.dir / "cold.bin").write_bytes(data)
        mount.cool(file)
        gate = proxy.inject(Gate(), method="GET", key=pack_at(17 * MIB))
        proxy.inject(403, times=99, method="GET", key=pack_at(33 * MIB))
        with opened(file, flags) as good, opened(file, flags) as bad:
            waiting = pool.submit(os.pread, good, 100, 17 * MIB)
            assert gate.reached.wait(30)
            for _ in range(2):
                with refused(errno.EIO):
                    os.pread(bad, 100, 33 * MIB)
            gate.opened.set()
            assert waiting.result(30) == data[17 * MIB :][:100]
