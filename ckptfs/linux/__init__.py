"""Linux's interfaces that Python lacks or leaves raw: locks, malloc, holes, processes and mounts."""
