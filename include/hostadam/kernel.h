#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace hostadam {

enum class DType : std::uint8_t { Float32, BFloat16, Float16 };

/// How both moments are stored. The reduced formats round stochastically.
enum class StateDType : std::uint8_t { Float32, BFloat16, Int8 };

/// How many bits of a bf16 weight's fp32 value are kept: its own 16, and a remainder for the rest.
/// Fewer than 32 round stochastically.
enum class WeightBits : std::uint8_t { Bits16 = 16, Bits24 = 24, Bits32 = 32 };

/// Int8 moments have two scales, one per moment, for every this many elements.
inline constexpr std::size_t kScaleElements = 32;

std::size_t element_bytes(DType dtype);
std::size_t element_bytes(StateDType dtype);

/// The hyperparameters of torch.optim.Adam, with AdamW's decay as the default.
struct Options {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool decoupled_weight_decay = true;
  bool maximize = false;
  bool bias_correction = true;
  /// Of the rounding noise.
  std::uint64_t seed = 0;

  /// Throws std::invalid_argument where the formula has no meaning.
  void validate() const;
  bool operator==(const Options&) const = default;
};

/// The scalars of one update, worked out in double precision and rounded once.
struct Coefficients {
  /// `step` counts from 1. Validates its arguments.
  static Coefficients at_step(const Options& options, std::int64_t step,
                              double grad_multiplier = 1.0);

  float grad_multiplier;
  float coupled_decay;
  float decoupled_factor;
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_sqrt_correction2;
  float eps;
  float step_size;
  std::uint64_t noise_key;
  std::uint64_t weight_noise_key;
};

/// The key of the noise that rounds a sum of gradients, for Transfer. `micro_batch` counts from 0.
std::uint64_t accumulation_noise_key(std::uint64_t seed, std::int64_t step,
                                     std::uint64_t micro_batch);

/// `count` elements of each array of one tensor. Nothing is owned, and no alignment is needed.
struct Spans {  // NOLINT(clang-analyzer-optin.performance.Padding): ordered for the reader
  std::size_t count = 0;
  void* weight = nullptr;
  DType weight_dtype = DType::Float32;
  const void* grad = nullptr;
  DType grad_dtype = DType::Float32;
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  StateDType state_dtype = StateDType::Float32;
  /// For Int8 moments alone.
  std::int16_t* moment_scales = nullptr;
  /// Selects AMSGrad when set.
  float* max_exp_avg_sq = nullptr;
  /// It has no effect on an fp32 weight, and must be 32 for an fp16 one.
  WeightBits weight_bits = WeightBits::Bits32;
  /// A bf16 weight of 32 bits needs one of these two, and an fp16 weight needs `master`. Like the
  /// next array, both may start as zeros.
  std::int16_t* remainder = nullptr;
  float* master = nullptr;
  /// For a bf16 weight of 24 bits alone.
  std::int8_t* remainder_int8 = nullptr;
  /// For a caller that keeps an fp32 master as `weight`: also receives the new weights, rounded as
  /// torch's cast rounds them.
  void* copy = nullptr;
  DType copy_dtype = DType::BFloat16;
  /// Overwrites `grad` with zeros once it has been read.
  bool clear_grad = false;
  /// The index of the first element within its tensor, on which the rounding noise depends.
  std::size_t position = 0;

  /// With Int8 moments, `offset` must be a multiple of kScaleElements.
  [[nodiscard]] Spans slice(std::size_t offset, std::size_t length) const;
  /// Throws std::invalid_argument if an array is missing or does not suit the weight's dtype.
  void validate() const;
};

/// Copies `count` elements, or adds them in fp32, rounding to nearest where `to` is narrower.
struct Transfer {
  std::size_t count = 0;
  void* to = nullptr;
  DType to_dtype = DType::Float32;
  const void* from = nullptr;
  DType from_dtype = DType::Float32;
  bool add = false;
  /// If set, a bf16 `to` is rounded stochastically, so that a long sum is right on average.
  std::optional<std::uint64_t> noise_key = std::nullopt;
  /// The index of the first element within its tensor, on which the rounding noise depends.
  std::size_t position = 0;
  /// If set, the sum of the squares of the new `to` is added to this, in the same pass.
  double* sum_of_squares = nullptr;
};

struct InstructionSet;

/// The fused update for one instruction set. Every instruction set gives the same bits.
class Kernel {
 public:
  /// The one that HOSTADAM_ISA names, or else the widest that this CPU runs.
  Kernel();
  /// Throws std::invalid_argument unless `isa` is one of available(), in any letter case.
  explicit Kernel(std::string_view isa);

  /// Widest first.
  static std::vector<std::string_view> available();
  [[nodiscard]] std::string_view isa() const;

  /// Runs on the calling thread. `spans` must pass validate().
  void update(const Spans& spans, const Coefficients& coefficients) const;
  /// Copies the moments of `from` to `to`, which has the same count, rounding to nearest.
  void convert_moments(const Spans& from, const Spans& to) const;
  void transfer(const Transfer& transfer) const;
  /// In double precision throughout.
  [[nodiscard]] double sum_of_squares(const void* data, DType dtype, std::size_t count) const;

 private:
  const InstructionSet* set_;
};

}  // namespace hostadam
#pragma GCC visibility pop
