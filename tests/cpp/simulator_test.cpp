// The simulated GPU must notice the mistakes that the other tests rely on it to notice.

#include <utility>

#include "memory/slab.h"
#include "scene.h"

namespace hostadam::testing {
namespace {

constexpr std::size_t kBytes = 4096;

class Simulator : public SimulatedPipeline {
 protected:
  /// The races since the last call, which TearDown() then accepts.
  std::int64_t take_races() {
    const std::int64_t now = counts().races;
    return now - std::exchange(races_before, now);
  }
};

/// An upload of ones that nothing has waited for, and room for a download on another stream.
struct Upload {
  Upload() {
    std::ranges::fill(ones, std::byte{1});
    api.copy_to_device(device.address(), ones.data(), kBytes, up.get());
    api.record_event(uploaded.get(), up.get());
  }

  std::byte download() {
    api.copy_to_host(target.data(), device.address() + kBytes - 1, 1, down.get());
    api.synchronize_stream(down.get());
    return target[0];
  }

  const cuda::Driver& api = cuda::driver();
  const cuda::Context& context = held_contexts().at(0);
  cuda::Context::Scope scope{context};
  cuda::Stream up{context};
  cuda::Stream down{context};
  cuda::Event uploaded{context};
  DeviceBuffer device{context, std::vector<std::byte>(kBytes)};
  Slab slab{2 * kBytes};
  std::span<std::byte> ones = slab.bytes().first(kBytes);
  std::span<std::byte> target = slab.bytes().last(kBytes);
  cuda::PinnedRange pin{context, slab.bytes()};
};

TEST_F(Simulator, AMissingWaitReadsOldBytesAndIsARace) {
  Upload upload;
  EXPECT_EQ(upload.download(), std::byte{0});
  EXPECT_EQ(take_races(), 1);
  upload.uploaded.synchronize();
}

TEST_F(Simulator, AWaitOnTheStreamOrOnTheHostIsNoRace) {
  for (const bool on_host : {false, true}) {
    Upload upload;
    if (on_host) {
      upload.uploaded.synchronize();
    } else {
      upload.api.stream_wait_event(upload.down.get(), upload.uploaded.get(), 0U);
    }
    EXPECT_EQ(upload.download(), std::byte{1});
  }
  EXPECT_EQ(take_races(), 0);
}

TEST_F(Simulator, UnpinningAndFreeingUnderACopyAreRaces) {
  {
    const Upload upload;
  }
  EXPECT_EQ(take_races(), 2);
}

}  // namespace
}  // namespace hostadam::testing
