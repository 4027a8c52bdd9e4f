"""`jumping_clock.py OFFSET_FILE ARGUMENT...` runs `elastrain`, with its date off by the seconds in the file.

Only Elastrain's own code sees the offset. gRPC hands its deadlines to the kernel, whose clock stays right.
"""

import sys
import time
from pathlib import Path

from elastrain.cli.main import main

offset_file, real_time = Path(sys.argv.pop(1)), time.time


def jumped_time():
    is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("elastrain")
    return real_time() + (float(offset_file.read_text()) if is_ours else 0)


time.time = jumped_time
main()
