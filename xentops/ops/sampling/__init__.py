"""Random draws, and the most probable classes."""
