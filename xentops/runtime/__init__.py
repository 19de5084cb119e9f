"""The CPU target, the threads, and who takes over a call."""
