"""A user's recent use: the devices that they have held on average, with older use counting less."""

HALF_LIFE_SECONDS = 86400.0


def after_holding(recent_devices: float, devices: float, seconds: float) -> float:
    """The average after a further stretch of time with that many devices."""
    kept: float = 0.5 ** (max(seconds, 0) / HALF_LIFE_SECONDS)
    return recent_devices * kept + devices * (1 - kept)
