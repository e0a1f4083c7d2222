// Which instruction sets this CPU runs, and the choice among them.

#include <strings.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <xsimd/xsimd.hpp>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernel/instruction_set.h"

namespace hostadam {
namespace {

std::vector<const InstructionSet*> detect() {
#ifdef __x86_64__
  const auto cpu = xsimd::available_architectures();
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);

  std::vector<const InstructionSet*> sets;
  if (cpu.avx512f && cpu.avx512cd && cpu.avx512dq && cpu.avx512bw) sets.push_back(&kAvx512);
  if (cpu.fma3_avx2 && (features & bit_F16C) != 0) sets.push_back(&kAvx2);
  sets.push_back(&kSse2);
  return sets;
#else
  return {&kNeon};
#endif
}

const std::vector<const InstructionSet*>& supported() {
  // CPUID traps to the hypervisor on a virtual machine.
  static const auto sets = detect();
  return sets;
}

const InstructionSet* find(const std::string& name, const std::string& asked_by) {
  std::string choices;
  for (const InstructionSet* set : supported()) {
    if (strcasecmp(set->name, name.c_str()) == 0) return set;
    choices += (choices.empty() ? "" : ", ") + std::string(set->name);
  }
  throw std::invalid_argument(asked_by + " is '" + name + "', but this CPU runs only: " + choices);
}

const InstructionSet* preferred() {
  const char* name = std::getenv("HOSTADAM_ISA");  // NOLINT(concurrency-mt-unsafe)
  return name == nullptr || *name == '\0' ? supported().front() : find(name, "HOSTADAM_ISA");
}

}  // namespace

Kernel::Kernel() : set_(preferred()) {}

Kernel::Kernel(std::string_view isa) : set_(find(std::string(isa), "the instruction set")) {}

std::vector<std::string_view> Kernel::available() {
  std::vector<std::string_view> names;
  for (const InstructionSet* set : supported()) names.emplace_back(set->name);
  return names;
}

std::string_view Kernel::isa() const { return set_->name; }

}  // namespace hostadam
