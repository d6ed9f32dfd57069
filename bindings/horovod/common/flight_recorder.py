"""Where a rank's flight recorder is. It is a memory file, which the core writes."""

FILE_NAME = "horovod-journal"
PATH_VARIABLE = "HOROVOD_JOURNAL"

# The core's record ends before this offset. From it on comes a line on the script's uncaught
# exception, which the launcher reads when the rank has exited.
EXCEPTION_OFFSET = 1 << 16
