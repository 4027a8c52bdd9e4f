"""The seeds of new jobs and searches."""

import secrets

from elastrain.v1.job_pb2 import JobSpec

SEEDS = 2**31


def seeded(spec: JobSpec) -> JobSpec:
    spec.seed_was_given = spec.HasField("seed")
    if not spec.seed_was_given:
        spec.seed = secrets.randbelow(SEEDS)
    return spec


def seed_of_sampler(template: JobSpec, made_trials: int) -> int:
    """It depends on the trials so far, or a search would draw its first values again after a restart."""
    return (template.seed + made_trials) % SEEDS if template.HasField("seed") else secrets.randbelow(SEEDS)
