"""The store through which ranks find one another, and report failures."""
