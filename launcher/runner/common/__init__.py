"""Helpers of Horovod's launcher that other software imports. Ours does not use them."""
