"""Runs Elastrain as a lab would have it installed: `python accounts.py ordinary|container ARGUMENTS...`

The tests' Python may lie in root's own folder. So this makes it reachable in a mount namespace, and then
becomes an account with no name, or root as it is in a container, which may not mount.
"""

import ctypes
import os
import sys

from elastrain_node_daemon.sandbox import confinement, walls

ORDINARY_ID = 61234
_PR_CAPBSET_DROP, _CAP_SYS_ADMIN = 24, 21

if __name__ == "__main__":
    if os.geteuid() == 0:
        install = walls.outermost(walls.install_paths({}))
        confinement.unshare(own_processes=False)
        confinement.mount_all(walls.plan_mounts(walls.closed_folders(install), install, {}))
        if sys.argv[1] == "ordinary":
            confinement.drop_rights(ORDINARY_ID)
        else:
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_SYS_ADMIN, 0, 0, 0)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "elastrain", *sys.argv[2:]])
