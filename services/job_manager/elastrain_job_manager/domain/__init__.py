"""Records, and the pure functions that change them. Nothing here does I/O."""
