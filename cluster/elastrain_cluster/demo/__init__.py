"""The main job, played through the SDK."""
