"""Lowering of schedules to programs, and the files that runtimes load."""
