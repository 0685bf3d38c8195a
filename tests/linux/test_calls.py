import errno
import os

import pytest

from ckptfs.linux.calls import append, memory_file


def test_an_append_goes_to_the_end_of_a_file_in_memory():
    with open(fd := memory_file("trial"), "r+b", buffering=0) as file:
        os.pwrite(fd, b"first", 0)
        assert append(fd, b"\0second") == 7
        assert file.read() == b"first\0second" and not os.get_inheritable(fd)


def test_a_failed_append_raises_its_errno():
    with open(os.devnull, "rb") as file, pytest.raises(OSError) as caught:
        append(file.fileno(), b"1")
    assert caught.value.errno == errno.EBADF
