"""Plans today's large models on H100s, and rehearses each plan at full size."""
