"""How bytes travel between the launcher's processes."""
