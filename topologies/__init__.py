"""Built-in machines, fabrics and readers."""
