// Fits a small network to a curve, each rank on its own samples:  horovodrun -np 2 ./train
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <horovod/torch.hpp>
#include <iostream>

int main() try {
  horovod::init();
  torch::manual_seed(horovod::rank());
  torch::nn::Sequential model(torch::nn::Linear(1, 32), torch::nn::Tanh(),
                              torch::nn::Linear(32, 1));
  horovod::broadcast_parameters(*model, 0);

  torch::optim::Adam adam(model->parameters(), 0.02);
  horovod::DistributedOptimizer optimizer(adam);
  torch::Tensor loss;
  for (int step = 0; step < 500; ++step) {
    const torch::Tensor x = torch::rand({32, 1}) * 6 - 3;
    optimizer.zero_grad();
    loss = torch::mse_loss(model->forward(x), x.sin());
    loss.backward();
    optimizer.step();
  }

  const auto average = horovod::allreduce(loss).item<double>();
  if (horovod::rank() == 0) std::cout << "loss " << std::fixed << average << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
