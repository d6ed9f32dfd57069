"""What every framework adapter shares."""
