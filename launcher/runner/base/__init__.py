"""Small things that every part of the launcher uses."""
