"""An answer as JSON, as text and as a picture."""
