"""Staged schedules for clusters of hosts, with or without faults. See docs/how-it-works/staged.md."""
