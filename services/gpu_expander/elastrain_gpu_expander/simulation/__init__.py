"""Replays traces through the policy. The service imports none of this."""
