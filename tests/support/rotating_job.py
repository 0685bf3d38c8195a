"""Save as the Hugging Face Trainer does with save_total_limit=2, but without its start-up time.

Usage: rotating_job.py DIRECTORY LAST_STEP [stay]. It resumes from the highest step and saves every 500. With
`stay` it then lives until its input ends.
"""

import json
import random
import shutil
import sys
from pathlib import Path


def files_at(step):
    def tensors(name):
        header = json.dumps({name: {"dtype": "U8", "shape": [40_000], "data_offsets": [0, 40_000]}}).encode()
        return len(header).to_bytes(8, "little") + header + random.Random(f"{name} {step}").randbytes(40_000)

    state = {"global_step": step, "log_history": [{"step": step, "eval_loss": 1 + abs(step - 1500) / 1000}]}
    files = {f"{name}.safetensors": tensors(name) for name in ("model", "optimizer")}
    return files | {"trainer_state.json": json.dumps(state).encode()}


def main(run, last):
    def steps():
        return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))

    start = max(steps(), default=0)
    for step in range(start + 500, last + 1, 500):
        (run / f"checkpoint-{step}").mkdir(parents=True)
        for name, data in files_at(step).items():
            (run / f"checkpoint-{step}" / name).write_bytes(data)
        for old in steps()[:-2]:
            shutil.rmtree(run / f"checkpoint-{old}")
    print(f"resumed from {start}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    if sys.argv[3:]:
        sys.stdin.read()
