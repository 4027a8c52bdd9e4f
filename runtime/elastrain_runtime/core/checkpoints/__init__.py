"""What a job needs in order to go on after a stop, and how it is stored."""
