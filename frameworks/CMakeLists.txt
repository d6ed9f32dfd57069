if(SKBUILD)
  install(DIRECTORY torch DESTINATION horovod PATTERN __pycache__ EXCLUDE)
endif()
