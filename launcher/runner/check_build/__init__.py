"""`horovodrun --check-build`: what was built, what works on a host, and how to mend the rest."""
