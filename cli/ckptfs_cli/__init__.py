"""The `ckptfs` command."""

import atexit
import gc

# Looking for cycles during imports and at exit would cost a quick command a quarter of a second.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
