#include <malloc.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "hostadam/engine.h"
#include "hostadam/errors.h"
#include "python/background.h"
#include "python/batch.h"
#include "python/ready_step.h"
#include "python/state_arrays.h"

namespace py = pybind11;
using namespace py::literals;

namespace hostadam::python {
namespace {

void bind_memory(py::module_& module) {
  py::class_<Block>(module, "Block", py::buffer_protocol()).def_buffer([](const Block& block) {
    return py::buffer_info(reinterpret_cast<unsigned char*>(block.bytes().data()),
                           static_cast<py::ssize_t>(block.bytes().size()));
  });
  module.def(
      "allocate_blocks",
      [](const std::vector<std::size_t>& sizes, int numa_node) {
        return allocate_blocks(sizes, numa_node);
      },
      "sizes_bytes"_a, "numa_node"_a = -1);
  module.def("inherit_at_next_fork",
             [](const std::vector<const Block*>& blocks) { inherit_at_next_fork(blocks); });
  // glibc keeps the pages of freed tensors until it is asked for them.
  module.def("trim_heap", [] { malloc_trim(0); });
  module.def("is_pooled", [](std::uintptr_t address) {
    return is_pooled(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
  });
}

void bind_engine(py::module_& module) {
  py::class_<Options>(module, "Options")
      .def_readonly("lr", &Options::lr)
      .def_readonly("beta1", &Options::beta1)
      .def_readonly("beta2", &Options::beta2)
      .def_readonly("eps", &Options::eps)
      .def_readonly("weight_decay", &Options::weight_decay)
      .def_readonly("decoupled_weight_decay", &Options::decoupled_weight_decay)
      .def_readonly("maximize", &Options::maximize)
      .def_readonly("bias_correction", &Options::bias_correction);

  py::class_<StepSeconds>(module, "StepSeconds")
      .def_readonly("waiting", &StepSeconds::waiting)
      .def_readonly("copy_in", &StepSeconds::copy_in)
      .def_readonly("update", &StepSeconds::update)
      .def_readonly("copy_out", &StepSeconds::copy_out);

  py::class_<Engine>(module, "Engine")
      .def(py::init([](int num_threads, const std::vector<int>& cpus, int numa_node,
                       int background_threads) {
             return std::make_unique<Engine>(
                 EngineConfig{.num_threads = num_threads,
                              .cpus = cpus,
                              .numa_node = numa_node,
                              .background_threads = background_threads,
                              .on_progress = &Background::schedule_release});
           }),
           "num_threads"_a, "cpus"_a = std::vector<int>(), "numa_node"_a = -1,
           "background_threads"_a = 0)
      .def("sums_of_squares", &sums_of_squares)
      .def("first_touch",
           [](Engine& engine, const std::vector<const Block*>& blocks) {
             std::vector<std::span<std::byte>> spans;
             spans.reserve(blocks.size());
             for (const Block* block : blocks) spans.push_back(block->bytes());
             const py::gil_scoped_release release;
             engine.first_touch(spans);
           })
      .def("take_warnings", &Engine::take_warnings)
      .def_property_readonly("background_seconds", &Engine::background_seconds)
      .def_property_readonly("num_threads", &Engine::num_threads)
      .def_property_readonly("staging_bytes", &Engine::staging_bytes)
      .def_property_readonly("isa", &Engine::isa);

  py::class_<Batch>(module, "Batch")
      .def(py::init<bool>(), "takes_strided"_a = false)
      .def("add", &Batch::add)
      .def("takes_as_strided", &Batch::takes_as_strided)
      .def("run", &Batch::run)
      .def("run_segments", &Batch::run_segments)
      .def("submit_segments", &Batch::submit_segments)
      .def("submit", &Batch::submit)
      .def("weights", &Batch::weights)
      .def("grads", &Batch::grads)
      .def_property_readonly("elements", &Batch::elements);

  module.attr("RING_BYTES") = kRingSlots * EngineConfig().slot_bytes;
  module.def("accumulation_noise_key", &accumulation_noise_key);
  module.def("read_group", &read_group);
  module.def("ready_batch", &ready_batch);
  module.def("with_gradients", &with_gradients);
  module.def("available_isas", &Kernel::available);
  module.def("notify_exit", &notify_exit);
}

void bind_background(py::module_& module) {
  py::class_<GradientBuffer>(module, "GradientBuffer")
      .def(py::init<py::object>())
      .def_property_readonly("tensor", &GradientBuffer::tensor)
      .def_property_readonly("is_zero", &GradientBuffer::is_zero)
      .def_property_readonly("scale", &GradientBuffer::scale)
      .def_property_readonly("sum_of_squares", &GradientBuffer::sum_of_squares)
      .def("clear", &GradientBuffer::clear)
      .def("multiply", &GradientBuffer::multiply)
      .def("mark_written", &GradientBuffer::mark_written);

  py::class_<Background>(module, "Background")
      .def(py::init<Engine&, py::type, py::function>(), py::keep_alive<1, 2>())
      .def("limit_bytes_in_flight", &Background::limit_bytes_in_flight)
      .def("offload", &Background::offload)
      .def("await_gradient", &Background::await_gradient)
      .def("await_update", &Background::await_update)
      .def("await_all", &Background::await_all)
      .def_property_readonly("is_updating", &Background::is_updating)
      .def_property_readonly("peak_bytes_in_flight", &Background::peak_bytes_in_flight)
      .def_readonly("seconds_for_weights", &Background::seconds_for_weights)
      .def_readonly("seconds_for_gradients", &Background::seconds_for_gradients);
  module.def("await_tensors", &Background::await_tensors);
  module.def("await_every_update", &Background::await_every_update);
  module.def("await_everything", &Background::await_everything);
  module.def("is_any_updating", &Background::is_any_updating);
}

}  // namespace
}  // namespace hostadam::python

PYBIND11_MODULE(_core, module) {
  py::register_local_exception<hostadam::OutOfMemory>(module, "OutOfMemory", PyExc_MemoryError);
  py::register_local_exception<hostadam::PartialStep>(module, "PartialStep", PyExc_RuntimeError);
  hostadam::python::bind_memory(module);
  hostadam::python::bind_schema(module);
  hostadam::python::bind_engine(module);
  hostadam::python::bind_background(module);
}
