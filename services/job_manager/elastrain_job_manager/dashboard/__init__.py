"""The web page, and the HTTP routes behind it."""
