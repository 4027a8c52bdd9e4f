"""What runs by itself: timers, and the publishing of events."""
