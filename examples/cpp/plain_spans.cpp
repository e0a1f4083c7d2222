// Minimises the sum of (w - 3)^2 with the engine alone, on plain arrays.

#include <hostadam/engine.h>

#include <array>
#include <cstdio>
#include <vector>

int main() {
  constexpr std::size_t kCount = 100000;
  std::vector<float> weight(kCount, 0.0F);
  std::vector<float> grad(kCount);

  // State starts as zeros. Any host memory would do; a pool's has huge pages.
  const std::array sizes{kCount * sizeof(float), kCount * sizeof(float)};
  const std::vector<hostadam::Block> moments = hostadam::allocate_blocks(sizes);

  hostadam::TensorUpdate tensor;
  tensor.spans = {.count = kCount,
                  .weight = weight.data(),
                  .grad = grad.data(),
                  .exp_avg = moments[0].bytes().data(),
                  .exp_avg_sq = moments[1].bytes().data()};
  tensor.options = {.lr = 0.05, .weight_decay = 0.0};

  hostadam::Engine engine;
  for (tensor.step = 1; tensor.step <= 500; ++tensor.step) {
    for (std::size_t i = 0; i < kCount; ++i) grad[i] = 2 * (weight[i] - 3);
    engine.step({&tensor, 1});
  }
  std::printf("w = %.3f\n", weight.back());
}
