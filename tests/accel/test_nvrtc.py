"""The kernels compile for real GPUs, with the compiler and options that CuPy uses. This needs no device."""

import ctypes
import re
from importlib.metadata import files

import pytest

from ckptfs_accel.cuda.source import KERNELS, OPTIONS, kernel_source


@pytest.fixture(scope="module")
def nvrtc():
    libraries = {file.name: file.locate() for file in files("nvidia-cuda-nvrtc-cu12")}
    # NVRTC opens its builtins by name alone, which finds them only if they are already loaded.
    ctypes.CDLL(next(path for name, path in libraries.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(libraries["libnvrtc.so.12"])


def compile_for(nvrtc, source, architecture):
    """The machine code, or None, and the compiler's messages."""
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0

    def fetch(what):
        size = ctypes.c_size_t()
        assert getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size)) == 0
        result = ctypes.create_string_buffer(size.value)
        assert getattr(nvrtc, f"nvrtcGet{what}")(program, result) == 0
        return result.raw

    by_cupy = "-ftz=true", f"-arch={architecture}", "--device-as-default-execution-space"
    options = [option.encode() for option in (*OPTIONS, *by_cupy, "--ptxas-options=-v")]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    result = None if failed else fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0").decode()
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return result


@pytest.mark.slow(on="sm_8")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100"])
def test_the_kernels_compile(nvrtc, architecture):
    cubin, messages = compile_for(nvrtc, kernel_source(), architecture)
    assert cubin, messages
    assert "warning" not in messages
    assert [name for name in KERNELS if f".text.{name}\0".encode() not in cubin] == []
    # The driver would set aside a longer stack for every thread that the GPU can hold, outside gpu_memory.
    assert sum(map(int, re.findall(r"(\d+) bytes stack frame", messages))) < 1024, messages
    assert len(re.findall(r"Used \d+ registers", messages)) == len(KERNELS)


def test_a_mistake_does_not_compile(nvrtc):
    cubin, messages = compile_for(nvrtc, kernel_source().replace("threadIdx", "threadIndex"), "sm_80")
    assert cubin is None
    assert "threadIndex" in messages
