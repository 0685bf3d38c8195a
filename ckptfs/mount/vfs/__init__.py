"""The file-system operations, which do not import pyfuse3. filesystem.py puts them together."""
