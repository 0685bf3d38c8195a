"""Copying a volume to its replicas, and promoting one."""
