#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
namespace hostadam {

// Bad arguments are reported as std::invalid_argument, before anything is written.

/// The host refused an allocation. The message carries the size.
class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The CUDA driver is missing or refused a call. No weight or state was written.
class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A step failed after its first write, so weights and state no longer belong together.
class PartialStep : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace hostadam
#pragma GCC visibility pop
