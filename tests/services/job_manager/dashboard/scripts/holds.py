"""Acts as a chief whose checkpoint was written under other libraries."""

import time

from chief import call

if call("ReportProgress", step=40, resumable=True)["may_resume_inexact"]:
    call("ReportProgress", step=41, resumable=True, inexact_since_step=40)
else:
    call("HoldJob", reason="NumPy has changed since its checkpoint.")
time.sleep(600)
