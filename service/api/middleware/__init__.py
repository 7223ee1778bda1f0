"""ASGI middleware for authentication and telemetry."""
