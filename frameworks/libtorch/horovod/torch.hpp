// The adapter for LibTorch: collectives on at::Tensor, and a distributed optimizer.
#pragma once

#include <horovod/torch/collectives.hpp>
#include <horovod/torch/optimizer.hpp>
