"""Local processes and their files: starting, reaping and exit statuses."""
