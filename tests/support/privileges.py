"""Running a command without the right to mount, so that it has to go through fusermount3."""

import os

UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"] * (os.geteuid() == 0)
