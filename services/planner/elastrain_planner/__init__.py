"""The planner: decides which cloud VMs to lease, and for which tasks."""
