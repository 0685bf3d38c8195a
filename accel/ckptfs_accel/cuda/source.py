"""The kernels' source, as one text that needs no include path."""

from importlib.resources import files

THREADS = 256  # in a thread block; a power of two
KERNELS = ("hash_tiles", "hash_trees", "split_planes")
OPTIONS = ("--std=c++17",)


def kernel_source() -> str:
    package = files("ckptfs_accel")
    parts = [package / "native" / "element.h", package / "cuda" / "blake3.cu", package / "cuda" / "planes.cu"]
    return "\n".join([f"enum {{ THREADS = {THREADS} }};", *(part.read_text("utf-8") for part in parts)])
