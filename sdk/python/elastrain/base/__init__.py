"""What clients and services must agree on: errors, units, a job's rules and the wire."""
