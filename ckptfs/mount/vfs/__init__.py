"""The file-system operations. They do not import pyfuse3."""
