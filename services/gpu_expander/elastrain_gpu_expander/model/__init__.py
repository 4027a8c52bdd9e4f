"""The cluster as a decision sees it: devices, jobs, their speeds, and what is free."""
