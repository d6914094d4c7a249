"""The commands of `python -m freenorm`."""
