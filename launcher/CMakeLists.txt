install(DIRECTORY runner DESTINATION horovod PATTERN __pycache__ EXCLUDE)
