"""Has each ckptfs process that a test starts report its faults to support/strict.py, and go on as it would.

A warning is reported and not raised, since the process might swallow the error. Other Python programs, such
as the training jobs, are left alone.
"""

import os
import sys


def report(kind, text):
    import json
    from contextlib import suppress

    with suppress(OSError):  # It may run as another user, or outlive the tests.
        fd = os.open(os.environ["STRICT_REPORTS"], os.O_WRONLY | os.O_APPEND)
        os.write(fd, f"{json.dumps([kind, text])}\n".encode())
        os.close(fd)


def watch():
    import logging
    import threading
    import traceback
    import warnings

    def also(owner, name, describe):
        usual = getattr(owner, name)

        def hook(*arguments):
            if text := describe(*arguments):
                report("fault", f"In {' '.join(sys.orig_argv[1:])[:200]}:\n{text}")
            return usual(*arguments)

        setattr(owner, name, hook)

    def raised(what, error):
        if error is not None and not isinstance(error, SystemExit):
            return f"{what}:\n{''.join(traceback.format_exception(error))}"
        return None

    def logged(_, record):
        if record.name == "py.warnings":
            return record.getMessage()
        return record.exc_info and raised("A traceback was logged", record.exc_info[1])

    warnings.simplefilter("default")
    also(warnings, "showwarning", lambda *warning: warnings.formatwarning(*warning[:4]))
    also(logging.Logger, "handle", logged)
    also(threading, "excepthook", lambda died: raised("A thread died", died.exc_value))
    also(sys, "excepthook", lambda _, error, __: raised("The process died", error))
    also(sys, "unraisablehook", lambda lost: raised("An error could not be raised", lost.exc_value))
    if os.path.basename(log := os.path.realpath("/proc/self/fd/2")) == "ckptfs.log":
        report("log", log)


_program = os.path.basename(next((word for word in sys.orig_argv[1:] if not word.startswith("-")), ""))
if "STRICT_REPORTS" in os.environ and (_program.startswith("ckptfs") or _program.endswith(".ckptfs")):
    watch()
