"""The kill sweep on a plain directory.

Each kill has a volume and a `ckptfs run --no-fuse` of its own, whose command dies when the job has. The save
before the last is let be copied, as training between two saves would, so the right step is that of a mount.
The two restarts run the watcher's code in this process, which is several times quicker.
"""

import shutil
import subprocess
import tempfile
from fnmatch import fnmatchcase

from support.plain import Machine, PlainNode, fast_clock

from sweeps.kill_sweep import Outcome, Sweep, kills, right_steps, start_of_last_save


class PlainSweep(Sweep):
    def __init__(self, scratch):
        # Lightning overwrites in place only if its temporary file is on another file system, as with a mount.
        self._elsewhere = tempfile.TemporaryDirectory(dir="/dev/shm")
        super().__init__(scratch, {"TMPDIR": self._elsewhere.name})

    def close(self):
        super().close()
        self._elsewhere.cleanup()

    def sweep(self, jobs, choose=lambda job, every: every):
        results, top = {}, self._scratch / "volume"
        for job in jobs:
            top.mkdir()
            plan = self._save(job, top / job.name)
            shutil.rmtree(top)
            for commit in job.commits:
                assert any(fnmatchcase(event, commit) for event in plan), (commit, plan)
            for kill in choose(job, kills(job, plan)):
                results[job.name, kill] = self._case(top, job, plan, kill)
                shutil.rmtree(top)
        return results

    def _killed(self, node, job, plan, kill):
        """Return the job's events."""
        count = sum(fnmatchcase(event, job.start) for event in plan[: start_of_last_save(job, plan) + 1])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*node.command(), "sh", "-c", "echo; cat; kill -9 $$"], **pipes) as run:
            try:
                assert run.stdout.readline(), run.stderr.read()
                events = self._save(
                    job, node / "case", kill, (node.store / "watcher.socket", job.start, count)
                )
                said = run.communicate(timeout=600)[1]
                is_clean = not any(word in node.log for word in ("Traceback", " ERROR "))
                assert run.returncode == 137 and is_clean, (kill, said, node.log)
            finally:
                run.kill()
                node.kill()
        return events

    def _case(self, top, job, plan, kill):
        node = PlainNode(top / "dir", top / "store", top / "remote")
        outcome = Outcome(right_steps(job, plan, self._killed(node, job, plan, kill)), [])
        shutil.copytree(node.remote, top / "remote2")
        with fast_clock() as clock:
            for where, remote in (("same store", node.remote), ("new store", top / "remote2")):
                if where == "new store":
                    node.destroy()
                machine = Machine(top, remote, clock)
                if not any((machine.run() / "case").iterdir()):  # A user may have meant that.
                    last_good = f"case/step_{job.steps[0]}"
                    assert f"{last_good}, can be undeleted" in "".join(machine.said), (kill, machine.said)
                    node("undelete", last_good)
                    machine.run()
                if why := self._ask("check", job.name, [(node / "case", outcome.steps)])[0]:
                    outcome.failures.append(f"{where}, steps {outcome.steps}: {machine.said}\n{why}")
        return outcome
