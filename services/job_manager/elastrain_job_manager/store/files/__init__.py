"""What the job manager keeps on disk beside its database."""
