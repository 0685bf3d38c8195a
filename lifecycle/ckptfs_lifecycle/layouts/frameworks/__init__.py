"""The built-in layouts, with one file for each framework.

To add a layout, write a module here that defines `LAYOUT = Layout(...)`, and add it to `LAYOUTS` below.
`megatron.py` is a short example, and `model.Layout` explains every field. Most layouts give five functions:

1. `recognize` says, from names alone, whether a directory is one of the framework's checkpoints.
2. `matches` says, from all of a checkpoint's files, whether this layout should inspect it.
3. `check` raises `Fault` on proof that the checkpoint cannot load. Files cut short are found without it.
4. `expect` yields what the framework usually writes and is absent. That alone is never grounds to act.
5. `describe` reads the step and the metrics.

Then add a whole save and a torn one to tests/layouts. A layout's name is stored with its checkpoints, so it
must never change.

The order of the list matters in two ways. The first layout that `matches` inspects a checkpoint, so a
framework stands before those whose files it can contain, as the Trainer stands before DeepSpeed. If two
layouts `recognize` a directory with equal evidence, the later one names it. `plain` matches everything, and
stays last.
"""

from ckptfs_lifecycle.layouts.frameworks import (
    accelerate,
    composer,
    dcp,
    deepspeed,
    hf,
    lightning,
    megatron,
    megatron_bridge,
    nanotron,
    nemo,
    orbax,
    plain,
    ray,
    speechbrain,
    tensorflow,
    verl,
)

LAYOUTS = (
    hf.LAYOUT,
    accelerate.LAYOUT,
    megatron_bridge.LAYOUT,
    megatron.LAYOUT,
    verl.LAYOUT,
    nemo.LAYOUT,
    deepspeed.UNIVERSAL,
    deepspeed.LAYOUT,
    orbax.LAYOUT,
    lightning.LAYOUT,
    composer.LAYOUT,
    nanotron.LAYOUT,
    ray.LAYOUT,
    speechbrain.LAYOUT,
    tensorflow.LAYOUT,
    dcp.LAYOUT,
    plain.LAYOUT,
)
