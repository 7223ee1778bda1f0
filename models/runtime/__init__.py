"""Device selection, engine fallback, threading and kernel compilation for all models."""
