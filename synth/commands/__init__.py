"""Thin click commands over the Python API."""
