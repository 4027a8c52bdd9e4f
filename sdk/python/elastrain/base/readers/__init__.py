"""Files as people write them, read with limits and with errors that name the line."""
