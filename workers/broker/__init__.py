"""The message queue and its admission control."""
