"""The sensor model: impulse responses, pile-up and the per-ray echo search."""
