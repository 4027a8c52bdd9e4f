"""The node's end of the ways into a job: shells, commands, ports, stacks and event files."""
