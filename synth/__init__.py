"""Synthesizes verified collective-communication schedules for GPU clusters."""
