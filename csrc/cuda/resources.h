#pragma once

// Owners of driver objects. Their destructors never throw, and do nothing unless may_clean_up().

#include <cstddef>
#include <span>

#include "cuda/driver.h"

namespace hostadam::cuda {

/// A reference to a device's primary context, which is the one that torch uses.
class Context {
 public:
  explicit Context(int ordinal);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// Makes the context current on this thread, and puts the caller's back afterwards.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& api_;
  };

  /// Runs a destructor's driver call within the context.
  template <class Release>
  void clean_up(const Release& release) const noexcept {
    if (!may_clean_up()) return;
    const bool pushed = api_.push_context.unchecked(handle_) == CUDA_SUCCESS;
    release(api_);
    CUcontext popped = nullptr;
    if (pushed) api_.pop_context.unchecked(&popped);
  }

  [[nodiscard]] int attribute(CUdevice_attribute which) const;
  [[nodiscard]] const Driver& api() const { return api_; }

 private:
  const Driver& api_;
  CUdevice device_ = 0;
  CUcontext handle_ = nullptr;
};

/// A stream that does not synchronise with the default one. `context` must outlive it.
class Stream {
 public:
  explicit Stream(const Context& context);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] CUstream get() const { return handle_; }
  /// Waits for whatever is queued, ignoring errors.
  void drain() const noexcept;

 private:
  const Context& context_;
  CUstream handle_ = nullptr;
};

/// An event whose waiter sleeps, leaving its core to the update. `context` must outlive it.
class Event {
 public:
  explicit Event(const Context& context);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  [[nodiscard]] CUevent get() const { return handle_; }
  void synchronize() const;
  [[nodiscard]] bool has_passed() const;

 private:
  const Context& context_;
  CUevent handle_ = nullptr;
};

/// Marks what is queued on one of the caller's streams now, for a copy to wait on later.
class Fence {
 public:
  Fence(int ordinal, CUstream stream);

  [[nodiscard]] const Event& event() const { return event_; }

 private:
  Context context_;
  Event event_;
};

/// Page-locks host memory for every device. `context` and the memory must outlive it.
class PinnedRange {
 public:
  PinnedRange(const Context& context, std::span<std::byte> bytes);
  PinnedRange(const PinnedRange&) = delete;
  PinnedRange& operator=(const PinnedRange&) = delete;
  ~PinnedRange();

 private:
  const Context& context_;
  void* start_;
};

}  // namespace hostadam::cuda
