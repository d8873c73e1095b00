"""torch's own optimizers: as chains with torch's numbers, and their state in and out."""
