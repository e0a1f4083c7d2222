// Fails each allocation in turn: operator new, and the mmap and madvise of a slab.

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <new>

#include "hostadam/errors.h"
#include "scene.h"

namespace {

std::atomic<std::int64_t> countdown = 0;
std::atomic<std::int64_t> live_allocations = 0;
std::atomic<std::int64_t> mapped_bytes = 0;
std::atomic<decltype(&simulation_is_running)> is_the_simulators = nullptr;

bool should_fail() {
  const auto is_exempt = is_the_simulators.load();
  return is_exempt != nullptr && !is_exempt() && --countdown == 0;
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  void* memory = should_fail() ? nullptr : std::malloc(std::max<std::size_t>(size, 1));
  if (memory == nullptr) throw std::bad_alloc();
  ++live_allocations;
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  live_allocations -= memory != nullptr ? 1 : 0;
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's --wrap
extern "C" {
decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;
decltype(madvise) __real_madvise;

void* __wrap_mmap(void* at, std::size_t size, int protection, int flags, int file, off_t offset) {
  errno = ENOMEM;
  if (should_fail()) return MAP_FAILED;
  mapped_bytes += static_cast<std::int64_t>(size);
  return __real_mmap(at, size, protection, flags, file, offset);
}

int __wrap_munmap(void* at, std::size_t size) {
  mapped_bytes -= static_cast<std::int64_t>(size);
  return __real_munmap(at, size);
}

int __wrap_madvise(void* at, std::size_t size, int advice) {
  errno = ENOMEM;
  return should_fail() ? -1 : __real_madvise(at, size, advice);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace hostadam::testing {
namespace {

enum class Outcome : std::uint8_t { NotReached, Survived, Refused, Partial };

template <class Action>
Outcome with_failure_at(std::int64_t nth, const Action& action) {
  Outcome outcome = Outcome::Survived;
  is_the_simulators = DRIVER(simulation_is_running);
  countdown = nth;
  try {
    action();
  } catch (const PartialStep&) {
    outcome = Outcome::Partial;
  } catch (const OutOfMemory&) {
    outcome = Outcome::Refused;
  } catch (const std::bad_alloc&) {
    outcome = Outcome::Refused;
  }
  return countdown.exchange(0) > 0 ? Outcome::NotReached : outcome;
}

/// Calls `trial(nth)` until no failure is reached, and counts the outcomes. Nothing may leak.
template <class Trial>
std::array<int, 4> tally(const Trial& trial) {
  trial(1 << 30);  // Makes what lives for good.
  std::array<int, 4> counts{};
  std::int64_t fewest_live = live_allocations;
  const std::int64_t mapped = mapped_bytes;
  for (std::int64_t nth = 1; counts[0] == 0; ++nth) {
    ++counts.at(static_cast<std::size_t>(trial(nth)));
    // oneTBB frees an observer's record only when its last worker has left.
    for (int waits = 0; live_allocations > fewest_live && waits < 5000; ++waits) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    const std::int64_t live = live_allocations;
    if (live > fewest_live || mapped_bytes != mapped) {
      ADD_FAILURE() << "failure " << nth << " leaks";
      break;
    }
    fewest_live = live;
  }
  return counts;
}

class Allocations : public SimulatedPipeline {};

TEST_F(Allocations, APoolIsMadeWholeOrNotAtAll) {
  const auto [unreached, survived, refused, partial] = tally([](std::int64_t nth) {
    const std::array<std::size_t, 4> sizes{10, 200 << 20, 100 << 20, 0};
    return with_failure_at(nth, [&] { EXPECT_EQ(allocate_blocks(sizes).size(), 4U); });
  });
  EXPECT_GT(refused, 8);
  EXPECT_EQ(partial, 0);
}

TEST_F(Allocations, AStepChangesNothingOrSaysSo) {
  for (const bool in_background : {false, true}) {
    const auto [unreached, survived, refused, partial] = tally([&](std::int64_t nth) {
      Outcome outcome{};
      {
        Scene scene({300, 3, 3, 3, 3, 40000}, {0, 0, 0, 0, 0, Location::kHost});
        outcome = with_failure_at(nth, [&] {
          Engine engine({.slot_bytes = 1024, .cpus = {0, 1}});
          if (in_background) {
            engine.wait(engine.submit(scene.updates));
          } else {
            engine.step(scene.updates);
          }
        });
        if (outcome != Outcome::Partial)
          scene.expect_bits_after(outcome == Outcome::Refused ? 0 : 1);
      }
      DRIVER(simulation_finish)();
      return outcome;
    });
    EXPECT_GT(refused, 5);
    EXPECT_GT(partial, 2);
  }
}

}  // namespace
}  // namespace hostadam::testing
