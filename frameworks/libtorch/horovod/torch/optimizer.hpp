// Training a LibTorch model on every rank's batch.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <horovod/torch/exchange.hpp>

namespace horovod {

// Overwrites every rank's parameters and buffers with the root's.
inline void broadcast_parameters(const torch::nn::Module& module, int root_rank,
                                 int process_set = HVD_GLOBAL_PROCESS_SET) {
  std::vector<at::Tensor> tensors = module.parameters();
  for (const at::Tensor& buffer : module.buffers()) {
    if (buffer.defined()) tensors.push_back(buffer);
  }
  broadcast_async_(tensors, root_rank, {"broadcast_parameters", process_set}).wait();
}

// Reduces an optimizer's gradients before each step. The optimizer must outlive this wrapper;
// schedulers and checkpoints keep using it directly. Every rank must take the same number of steps.
class DistributedOptimizer {
 public:
  explicit DistributedOptimizer(torch::optim::Optimizer& optimizer, hvd_reduce_op op = HVD_AVERAGE,
                                int process_set = HVD_GLOBAL_PROCESS_SET)
      : optimizer_(optimizer), op_(op), options_{"", process_set} {
    if (op != HVD_AVERAGE && op != HVD_SUM) {
      throw Exception(HVD_INVALID_ARGUMENT, "an optimizer's op must be HVD_AVERAGE or HVD_SUM");
    }
    exchange_ = std::make_shared<detail::Exchange>(optimizer, op, process_set);
  }

  // After a synchronize() with no step(), call this rather than the optimizer's own zero_grad().
  void zero_grad(bool set_to_none = true) {
    optimizer_.zero_grad(set_to_none);
    exchange_->cleared();
    synchronized_ = false;
  }

  // Reduces the gradients now, so that they can be clipped; step() then uses them as they are. Call
  // it once, after the step's last backward pass. A parameter that no rank used gets no gradient,
  // and a sparse gradient becomes dense.
  void synchronize() {
    exchange_->synchronize();
    synchronized_ = true;
  }

  // With a closure, as for LBFGS, the gradients and the loss are reduced each time it runs.
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure = nullptr) {
    torch::optim::Optimizer::LossClosure joint;
    if (closure) {
      joint = [&] {
        const at::Tensor loss = closure();
        synchronize();
        return allreduce(loss, op_, options_);
      };
    } else if (!synchronized_) {
      synchronize();
    }
    at::Tensor loss = optimizer_.step(joint);
    exchange_->stepped();
    synchronized_ = false;
    return loss;
  }

 private:
  torch::optim::Optimizer& optimizer_;
  hvd_reduce_op op_;
  Options options_;
  std::shared_ptr<detail::Exchange> exchange_;
  bool synchronized_ = false;
};

}  // namespace horovod
