# PyTorch, TensorFlow, mpi4py and horovod-ng, all from conda-forge but the last, which is built
# from this folder:
#   conda env create --file environment.yml
name: horovod-ng
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch
  - tensorflow
  - mpi4py
  - openmpi
  # For the build
  - cmake
  - cxx-compiler
  - ninja
  - pip
  - pip:
      - .
