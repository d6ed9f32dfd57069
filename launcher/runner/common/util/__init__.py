"""Variables, keys and timeouts, under Horovod's names."""
