// Fits a small bf16 network to a sine, with a schedule, clipping and a resume halfway.

#include <hostadam/libtorch.h>
#include <torch/cuda.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <cstdio>
#include <sstream>

int main() try {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  // CUDA is seen once the program also links `torch` from find_package(Torch).
  const torch::Device device(torch::cuda::is_available() ? torch::kCUDA : torch::kCPU);
  nn::Sequential model(nn::Linear(1, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(),
                       nn::Linear(64, 1));
  model->to(device, torch::kBFloat16);
  const torch::Tensor x = torch::linspace(-3, 3, 256, device).unsqueeze(1);

  std::stringstream checkpoint;
  for (int half = 0; half < 2; ++half) {
    hostadam::libtorch::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-2),
                                        {.max_grad_norm = 1.0});
    if (half == 1) torch::load(optimizer, checkpoint);
    torch::optim::StepLR schedule(optimizer, 50, 0.6);
    torch::Tensor loss;
    for (int step = 0; step < 200; ++step) {
      optimizer.zero_grad();
      loss = torch::mse_loss(model->forward(x.to(torch::kBFloat16)).to(torch::kFloat), x.sin());
      loss.backward();
      optimizer.step();
      schedule.step();
    }
    std::printf("loss %.5f\n", loss.item<double>());
    if (half == 0) torch::save(optimizer, checkpoint);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
