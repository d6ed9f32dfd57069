"""Which hosts a job runs on, what they offer, and where each rank goes."""
