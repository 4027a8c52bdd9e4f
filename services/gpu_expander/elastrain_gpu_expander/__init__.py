"""The GPU expander: decides how many workers each job gets, and where. It stores nothing."""
