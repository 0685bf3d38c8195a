"""From a cut of the catalog to a committed snapshot."""
