#include "libtorch/state.h"

#include <algorithm>
#include <utility>

#include "hostadam/pool.h"

namespace hostadam::libtorch {
namespace {

/// One state tensor: its field of the schema, and its dtype in one format.
struct Array {
  const StateField* field;
  at::ScalarType dtype;

  [[nodiscard]] std::string_view key() const { return field->key; }
};

/// It has room for every field, so that a step allocates nothing for them.
using Arrays = c10::SmallVector<Array, kStateFields.size()>;

at::ScalarType scalar_type(Element element) {
  if (element == Element::Int8) return at::kChar;
  if (element == Element::Int16) return at::kShort;
  return element == Element::BFloat16 ? at::kBFloat16 : at::kFloat;
}

Arrays arrays_of(const StateFormat& format) {
  Arrays arrays;
  for (const StateField& field : kStateFields) {
    const Element element = field.element_in(format);
    if (element != Element::None) arrays.push_back({&field, scalar_type(element)});
  }
  return arrays;
}

Arrays moment_arrays(StateDType dtype) { return arrays_of({.state_dtype = dtype}); }

/// Returns the first array of the state that has this use, or null.
const at::Tensor* array_for(Use use, const ParamState& state) {
  for (const StateField& field : kStateFields) {
    const auto found = state.arrays.find(field.key);
    if (field.use == use && found != state.arrays.end()) return &found->second;
  }
  return nullptr;
}

Precision precision_for(const at::Tensor& weight, Precision chosen) {
  return hostadam::precision_for(static_cast<std::size_t>(weight.numel()), chosen);
}

Arrays arrays_for(const at::Tensor& weight, Precision precision, bool amsgrad) {
  return arrays_of({.weight_dtype = dtype_of(weight).value_or(DType::Float32),
                    .state_dtype = precision.state_dtype,
                    .amsgrad = amsgrad,
                    .weight_bits = precision.weight_bits});
}

/// Returns the codes of the first moment, or null if the moments are floats.
const at::Tensor* int8_codes(const ParamState& state) {
  const auto found = state.arrays.find(moment_arrays(StateDType::Int8).front().key());
  return found == state.arrays.end() ? nullptr : &found->second;
}

struct Layout {
  Layout(const StateField& field, const at::Tensor& weight)
      : sizes(weight.sizes()), strides(weight.strides()) {
    if (field.values_per_block == 0) return;
    const auto width = static_cast<std::int64_t>(field.values_per_block);
    sizes = {static_cast<std::int64_t>(blocks_in(static_cast<std::size_t>(weight.numel()))), width};
    strides = {width, 1};
  }

  at::DimVector sizes;
  at::DimVector strides;
};

bool bind_all(Spans& spans, const Arrays& arrays, const ParamState& state,
              const at::Tensor& weight) {
  return std::ranges::all_of(arrays, [&](const Array& array) {
    const auto found = state.arrays.find(array.key());
    if (found == state.arrays.end() || !found->second.defined()) return false;
    const at::Tensor& value = found->second;
    const Layout layout(*array.field, weight);
    const bool fits = value.is_cpu() && value.scalar_type() == array.dtype &&
                      value.sizes().equals(layout.sizes) && value.strides().equals(layout.strides);
    if (fits) array.field->bind(spans, value.data_ptr());
    return fits;
  });
}

void check_source(const Wanted& wanted) {
  const ParamState& source = *wanted.source;
  TORCH_CHECK(source.step >= 0, "hostadam: the step of ", wanted.name, " is ", source.step);
  const bool int8 = int8_codes(source) != nullptr;
  for (const Array& array : moment_arrays(int8 ? StateDType::Int8 : StateDType::Float32)) {
    TORCH_CHECK(source.arrays.contains(array.key()), "hostadam: the state of ", wanted.name,
                " lacks ", array.key());
  }
  // These two formats have every array of integers. Floats of any width can be converted.
  constexpr StateFormat kIntegers{.weight_dtype = DType::BFloat16, .state_dtype = StateDType::Int8};
  constexpr StateFormat kBytes{.weight_dtype = DType::BFloat16, .weight_bits = WeightBits::Bits24};
  for (const StateField& field : kStateFields) {
    const auto found = source.arrays.find(field.key);
    if (found == source.arrays.end()) continue;
    const at::Tensor& value = found->second;
    const Layout layout(field, wanted.weight);
    TORCH_CHECK(value.defined() && value.sizes().equals(layout.sizes), "hostadam: the ", field.key,
                " of ", wanted.name, " has shape ", value.sizes(), ", not ",
                at::IntArrayRef(layout.sizes));
    const bool has_bytes = field.element_in(kBytes) == Element::Int8;
    const Element integer = has_bytes ? Element::Int8 : field.element_in(kIntegers);
    const bool fits = integer == Element::None ? value.is_floating_point()
                                               : value.scalar_type() == scalar_type(integer);
    TORCH_CHECK(fits, "hostadam: the ", field.key, " of ", wanted.name, " has dtype ",
                value.dtype());
  }
}

/// Converts the moments of one state into the existing arrays of another.
void convert(const ParamState& from, StateDType from_dtype, const ParamState& to,
             StateDType to_dtype, const at::Tensor& like) {
  Spans source{.count = static_cast<std::size_t>(like.numel()), .state_dtype = from_dtype};
  Spans target{.count = source.count, .state_dtype = to_dtype};
  TORCH_CHECK(like.is_non_overlapping_and_dense() &&
                  bind_all(source, moment_arrays(from_dtype), from, like) &&
                  bind_all(target, moment_arrays(to_dtype), to, like),
              "hostadam: int8 moments must be on the CPU, and both have one layout");
  Kernel().convert_moments(source, target);
}

ParamState fp32_moments_like(const at::Tensor& like) {
  ParamState wide;
  for (const Array& array : moment_arrays(StateDType::Float32)) {
    wide.arrays.emplace(array.key(), at::empty_strided(like.sizes(), like.strides(), at::kFloat));
  }
  return wide;
}

void copy_shared_keys(const ParamState& from, const ParamState& to) {
  for (const auto& [key, target] : to.arrays) {
    if (from.arrays.contains(key)) target.copy_(from.arrays.at(key));
  }
}

/// Converts between the remainders of 24 and 32 bits, rounding to nearest.
void convert_remainder(const ParamState& source, const ParamState& state) {
  const at::Tensor* from = array_for(Use::WeightPrecision, source);
  const at::Tensor* to = array_for(Use::WeightPrecision, state);
  if (from == nullptr || to == nullptr) return;
  if (from->scalar_type() == at::kChar && to->scalar_type() == at::kShort) {
    to->copy_(*from).mul_(256);
  } else if (from->scalar_type() == at::kShort && to->scalar_type() == at::kChar) {
    // The weight stays as it is, so a remainder must not round up past the largest byte.
    to->copy_(from->clamp_max(127 * 256).add_(128).bitwise_right_shift_(8));
  }
}

/// Int8 blocks follow the order in memory, so a change of layout goes through fp32 too.
void fill(const ParamState& state, StateDType dtype, const ParamState& source,
          const at::Tensor& weight) {
  copy_shared_keys(source, state);
  convert_remainder(source, state);
  const bool to_int8 = dtype == StateDType::Int8;
  ParamState floats = source;
  if (const at::Tensor* codes = int8_codes(source)) {
    if (to_int8 && codes->strides() == weight.strides()) return;
    floats = fp32_moments_like(*codes);
    convert(source, StateDType::Int8, floats, StateDType::Float32, *codes);
    copy_shared_keys(floats, state);
  }
  if (!to_int8) return;
  const ParamState laid_out = fp32_moments_like(weight);
  copy_shared_keys(floats, laid_out);
  convert(laid_out, StateDType::Float32, state, dtype, weight);
}

}  // namespace

std::optional<DType> dtype_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return DType::Float32;
  if (tensor.scalar_type() == at::kBFloat16) return DType::BFloat16;
  if (tensor.scalar_type() == at::kHalf) return DType::Float16;
  return std::nullopt;
}

bool bind_state(Spans& spans, const ParamState& state, const at::Tensor& weight, bool amsgrad) {
  const Precision precision = precision_for(weight, {spans.state_dtype, spans.weight_bits});
  spans.state_dtype = precision.state_dtype;
  return bind_all(spans, arrays_for(weight, precision, amsgrad), state, weight);
}

std::vector<ParamState> make_states(const std::vector<Wanted>& wanted, Precision precision,
                                    Engine& engine, int numa_node) {
  std::vector<Arrays> arrays;
  std::vector<std::size_t> sizes_bytes;
  for (const Wanted& one : wanted) {
    TORCH_CHECK(
        precision.weight_bits == WeightBits::Bits32 || one.weight.scalar_type() != at::kHalf,
        "hostadam: ", one.name, " is fp16 and needs its whole master, so weight_bits must be 32");
    if (one.source != nullptr) check_source(one);
    const bool had_max = one.source != nullptr && array_for(Use::Amsgrad, *one.source) != nullptr;
    arrays.push_back(
        arrays_for(one.weight, precision_for(one.weight, precision), one.amsgrad || had_max));
    for (const Array& array : arrays.back()) {
      const auto count = c10::multiply_integers(Layout(*array.field, one.weight).sizes);
      sizes_bytes.push_back(static_cast<std::size_t>(count) * c10::elementSize(array.dtype));
    }
  }
  std::vector<Block> blocks = allocate_blocks(sizes_bytes, numa_node);
  std::vector<std::span<std::byte>> fresh;
  fresh.reserve(blocks.size());
  for (const Block& block : blocks) fresh.push_back(block.bytes());
  engine.first_touch(fresh);

  const c10::InferenceMode editable(false);
  const torch::NoGradGuard no_grad;
  std::vector<ParamState> states(wanted.size());
  auto block = blocks.begin();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    for (const Array& array : arrays[i]) {
      const Layout layout(*array.field, wanted[i].weight);
      const auto owner = std::make_shared<Block>(std::move(*block++));
      states[i].arrays.emplace(array.key(), at::from_blob(
                                                owner->bytes().data(), layout.sizes, layout.strides,
                                                [owner](void*) {}, at::TensorOptions(array.dtype)));
    }
    if (wanted[i].source == nullptr) continue;
    states[i].step = wanted[i].source->step;
    const at::Tensor& weight = wanted[i].weight;
    fill(states[i], precision_for(weight, precision).state_dtype, *wanted[i].source, weight);
  }
  return states;
}

void ParamState::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("step", c10::IValue(step));
  for (const auto& [key, value] : arrays) archive.write(key, c10::IValue(value));
}

void ParamState::serialize(torch::serialize::InputArchive& archive) {
  for (const std::string& key : archive.keys()) {
    c10::IValue value;
    archive.read(key, value);
    TORCH_CHECK(key == "step" ? value.isInt() : value.isTensor(), "hostadam: the saved ", key,
                " is a ", value.tagKind());
    if (key == "step") {
      step = value.toInt();
    } else {
      arrays[key] = value.toTensor();
    }
  }
}

}  // namespace hostadam::libtorch
