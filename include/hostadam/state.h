#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "hostadam/kernel.h"

/// The state schema: which arrays a parameter's state consists of. The Python package, its binding
/// and the LibTorch optimizers all read it from here, and checkpoints use its keys.
namespace hostadam {

/// What the user chooses of a format.
struct Precision {
  StateDType state_dtype = StateDType::Float32;
  WeightBits weight_bits = WeightBits::Bits32;
};

/// A smaller weight has float32 moments in place of int8 ones, as in bitsandbytes. Biases, norms
/// and gates mix gradients of very different sizes, which cannot share a scale, and they save
/// little.
inline constexpr std::size_t kFewestInt8Elements = 4096;

/// The precision of one weight, given the number of its elements on all ranks together.
constexpr Precision precision_for(std::size_t weight_elements, Precision chosen) {
  if (chosen.state_dtype == StateDType::Int8 && weight_elements < kFewestInt8Elements) {
    chosen.state_dtype = StateDType::Float32;
  }
  return chosen;
}

/// Everything that decides which arrays a parameter has.
struct StateFormat {
  DType weight_dtype = DType::Float32;
  StateDType state_dtype = StateDType::Float32;
  bool amsgrad = false;
  /// Gives a bf16 weight of 32 bits an fp32 master in place of a remainder.
  bool prefers_master = false;
  WeightBits weight_bits = WeightBits::Bits32;

  [[nodiscard]] constexpr bool is_bf16_with(WeightBits bits) const {
    return weight_dtype == DType::BFloat16 && weight_bits == bits;
  }
};

/// The type of an array's elements. None means that the format has no such array.
enum class Element : std::uint8_t { None, Float32, BFloat16, Int16, Int8 };

enum class Use : std::uint8_t { Moments, Amsgrad, WeightPrecision };

struct StateField {
  std::string_view key;
  Use use;
  Element (*element_in)(const StateFormat&);
  /// Points the member of Spans that belongs to this field at an array.
  void (*bind)(Spans&, void*);
  /// Zero for an array with the weight's shape and layout. Otherwise the array is contiguous, with
  /// one row of this many values for every kScaleElements of the weight.
  std::size_t values_per_block = 0;
};

constexpr std::size_t blocks_in(std::size_t weight_elements) {
  return (weight_elements + kScaleElements - 1) / kScaleElements;
}

namespace detail {

template <auto member>
void bind(Spans& spans, void* data) {
  spans.*member = static_cast<std::remove_reference_t<decltype(spans.*member)>>(data);
}

constexpr Element only_if(bool present, Element element) {
  return present ? element : Element::None;
}

constexpr Element float_moment(const StateFormat& format) {
  if (format.state_dtype == StateDType::Float32) return Element::Float32;
  return only_if(format.state_dtype == StateDType::BFloat16, Element::BFloat16);
}

template <Element element>
constexpr Element with_int8(const StateFormat& format) {
  return only_if(format.state_dtype == StateDType::Int8, element);
}

constexpr Element maximum(const StateFormat& format) {
  return only_if(format.amsgrad, Element::Float32);
}

constexpr Element remainder(const StateFormat& format) {
  return only_if(format.is_bf16_with(WeightBits::Bits32) && !format.prefers_master, Element::Int16);
}

constexpr Element remainder_int8(const StateFormat& format) {
  return only_if(format.is_bf16_with(WeightBits::Bits24), Element::Int8);
}

constexpr Element master(const StateFormat& format) {
  return only_if(format.weight_dtype == DType::Float16 ||
                     (format.is_bf16_with(WeightBits::Bits32) && format.prefers_master),
                 Element::Float32);
}

}  // namespace detail

/// A state that has this key is kept with `prefers_master`.
inline constexpr std::string_view kMasterKey = "master";

/// Int8 moments do not have torch's keys, so that its optimizers cannot take the codes for values.
inline constexpr auto kStateFields = std::to_array<StateField>({
    {"exp_avg", Use::Moments, detail::float_moment, detail::bind<&Spans::exp_avg>},
    {"exp_avg_sq", Use::Moments, detail::float_moment, detail::bind<&Spans::exp_avg_sq>},
    {"exp_avg_int8", Use::Moments, detail::with_int8<Element::Int8>, detail::bind<&Spans::exp_avg>},
    {"exp_avg_sq_int8", Use::Moments, detail::with_int8<Element::Int8>,
     detail::bind<&Spans::exp_avg_sq>},
    {"moment_scales", Use::Moments, detail::with_int8<Element::Int16>,
     detail::bind<&Spans::moment_scales>, 2},
    {"max_exp_avg_sq", Use::Amsgrad, detail::maximum, detail::bind<&Spans::max_exp_avg_sq>},
    {"remainder", Use::WeightPrecision, detail::remainder, detail::bind<&Spans::remainder>},
    {"remainder_int8", Use::WeightPrecision, detail::remainder_int8,
     detail::bind<&Spans::remainder_int8>},
    {kMasterKey, Use::WeightPrecision, detail::master, detail::bind<&Spans::master>},
});

/// The most arrays that any one format has.
inline constexpr std::size_t kMostStateArrays = [] {
  std::ptrdiff_t most = 0;
  for (const DType weight : {DType::Float32, DType::BFloat16, DType::Float16}) {
    for (const StateDType state : {StateDType::Float32, StateDType::BFloat16, StateDType::Int8}) {
      const StateFormat format{.weight_dtype = weight, .state_dtype = state, .amsgrad = true};
      most = std::max(most, std::ranges::count_if(kStateFields, [&](const StateField& field) {
                        return field.element_in(format) != Element::None;
                      }));
    }
  }
  return static_cast<std::size_t>(most);
}();

/// The position of a key in kStateFields.
constexpr std::optional<std::size_t> field_index(std::string_view key) {
  for (std::size_t i = 0; i < kStateFields.size(); ++i) {
    if (kStateFields[i].key == key) return i;
  }
  return std::nullopt;
}

}  // namespace hostadam
