"""The job manager: owns all durable state, checks every change to it, and publishes it."""
