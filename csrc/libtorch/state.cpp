#include "libtorch/state.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "hostadam/pool.h"

namespace hostadam::libtorch {
namespace {

constexpr std::string_view kScales = "moment_scales";

/// One state tensor: its key, its dtype, and where the kernel wants its address.
struct Array {
  std::string_view key;
  at::ScalarType dtype;
  void (*bind)(Spans&, void*);
};

template <auto member>
void set(Spans& spans, void* data) {
  spans.*member = static_cast<std::remove_reference_t<decltype(spans.*member)>>(data);
}

/// At most five, so that a step allocates nothing for them.
using Arrays = c10::SmallVector<Array, 5>;

Arrays moment_arrays(StateDType dtype) {
  if (dtype == StateDType::Int8) {
    return {{"exp_avg_int8", at::kChar, set<&Spans::exp_avg>},
            {"exp_avg_sq_int8", at::kChar, set<&Spans::exp_avg_sq>},
            {kScales, at::kShort, set<&Spans::moment_scales>}};
  }
  const at::ScalarType wide = dtype == StateDType::Float32 ? at::kFloat : at::kBFloat16;
  return {{"exp_avg", wide, set<&Spans::exp_avg>}, {"exp_avg_sq", wide, set<&Spans::exp_avg_sq>}};
}

Arrays arrays_for(const at::Tensor& weight, StateDType dtype, bool amsgrad) {
  Arrays arrays = moment_arrays(dtype);
  if (amsgrad) arrays.push_back({"max_exp_avg_sq", at::kFloat, set<&Spans::max_exp_avg_sq>});
  if (weight.scalar_type() == at::kBFloat16) {
    arrays.push_back({"remainder", at::kShort, set<&Spans::remainder>});
  } else if (weight.scalar_type() == at::kHalf) {
    arrays.push_back({"master", at::kFloat, set<&Spans::master>});
  }
  return arrays;
}

struct Layout {
  Layout(std::string_view key, const at::Tensor& weight)
      : sizes(weight.sizes()), strides(weight.strides()) {
    if (key != kScales) return;
    constexpr auto kBlock = static_cast<std::int64_t>(kScaleElements);
    sizes = {(weight.numel() + kBlock - 1) / kBlock, 2};
    strides = {2, 1};
  }

  at::DimVector sizes;
  at::DimVector strides;
};

bool bind_all(Spans& spans, const Arrays& arrays, const ParamState& state,
              const at::Tensor& weight) {
  return std::ranges::all_of(arrays, [&](const Array& array) {
    const auto found = state.arrays.find(array.key);
    if (found == state.arrays.end() || !found->second.defined()) return false;
    const at::Tensor& value = found->second;
    const Layout layout(array.key, weight);
    const bool fits = value.is_cpu() && value.scalar_type() == array.dtype &&
                      value.sizes().equals(layout.sizes) && value.strides().equals(layout.strides);
    if (fits) array.bind(spans, value.data_ptr());
    return fits;
  });
}

void check_source(const Wanted& wanted) {
  const ParamState& source = *wanted.source;
  TORCH_CHECK(source.step >= 0, "hostadam: the step of ", wanted.name, " is ", source.step);
  const bool int8 = source.arrays.contains(kScales);
  for (const Array& array : moment_arrays(int8 ? StateDType::Int8 : StateDType::Float32)) {
    TORCH_CHECK(source.arrays.contains(array.key), "hostadam: the state of ", wanted.name,
                " lacks ", array.key);
  }
  for (const auto& [key, value] : source.arrays) {
    const Layout layout(key, wanted.weight);
    TORCH_CHECK(value.defined() && value.sizes().equals(layout.sizes), "hostadam: the ", key,
                " of ", wanted.name, " has shape ", value.sizes(), ", not ",
                at::IntArrayRef(layout.sizes));
    const bool is_short = key == kScales || key == "remainder";
    const bool fits = is_short                 ? value.scalar_type() == at::kShort
                      : key.ends_with("_int8") ? value.scalar_type() == at::kChar
                                               : value.is_floating_point();
    TORCH_CHECK(fits, "hostadam: the ", key, " of ", wanted.name, " has dtype ", value.dtype());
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
    wide.arrays.emplace(array.key, at::empty_strided(like.sizes(), like.strides(), at::kFloat));
  }
  return wide;
}

void copy_shared_keys(const ParamState& from, const ParamState& to) {
  for (const auto& [key, target] : to.arrays) {
    if (from.arrays.contains(key)) target.copy_(from.arrays.at(key));
  }
}

/// Int8 blocks follow the order in memory, so a change of layout goes through fp32 too.
void fill(const ParamState& state, StateDType dtype, const ParamState& source,
          const at::Tensor& weight) {
  copy_shared_keys(source, state);
  const bool to_int8 = dtype == StateDType::Int8;
  ParamState floats = source;
  if (source.arrays.contains(kScales)) {
    const at::Tensor& codes = source.arrays.at("exp_avg_int8");
    if (to_int8 && codes.strides() == weight.strides()) return;
    floats = fp32_moments_like(codes);
    convert(source, StateDType::Int8, floats, StateDType::Float32, codes);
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
  return bind_all(spans, arrays_for(weight, spans.state_dtype, amsgrad), state, weight);
}

std::vector<ParamState> make_states(const std::vector<Wanted>& wanted, StateDType state_dtype,
                                    Engine& engine, int numa_node) {
  std::vector<Arrays> arrays;
  std::vector<std::size_t> sizes_bytes;
  for (const Wanted& one : wanted) {
    if (one.source != nullptr) check_source(one);
    const bool had_max = one.source != nullptr && one.source->arrays.contains("max_exp_avg_sq");
    arrays.push_back(arrays_for(one.weight, state_dtype, one.amsgrad || had_max));
    for (const Array& array : arrays.back()) {
      const auto count = c10::multiply_integers(Layout(array.key, one.weight).sizes);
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
      const Layout layout(array.key, wanted[i].weight);
      const auto owner = std::make_shared<Block>(std::move(*block++));
      states[i].arrays.emplace(array.key, at::from_blob(
                                              owner->bytes().data(), layout.sizes, layout.strides,
                                              [owner](void*) {}, at::TensorOptions(array.dtype)));
    }
    if (wanted[i].source == nullptr) continue;
    states[i].step = wanted[i].source->step;
    fill(states[i], state_dtype, *wanted[i].source, wanted[i].weight);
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
