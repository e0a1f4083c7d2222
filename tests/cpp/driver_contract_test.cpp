// What the pipeline assumes of the driver. On a GPU these check the simulator against it.

#include <gtest/gtest.h>

#include <future>

#include <algorithm>
#include <array>

#include "gpu.h"
#include "memory/slab.h"

namespace hostadam::testing {
namespace {

constexpr std::size_t kBytes = 65536;

std::vector<std::byte> filled(int value) {
  return std::vector<std::byte>(kBytes, static_cast<std::byte>(value));
}

class DriverContract : public ::testing::Test {
 protected:
  DriverContract() { configure_simulation({}); }

  const cuda::Driver& api_ = cuda::driver();
  const cuda::Context& context_ = held_contexts().at(0);
  cuda::Context::Scope scope_{context_};
  cuda::Stream first_{context_};
  cuda::Stream second_{context_};
  cuda::Event event_{context_};
  DeviceBuffer device_{context_, filled(0)};
  Slab slab_{2 * kBytes};
  std::span<std::byte> low_ = slab_.bytes().first(kBytes);
  std::span<std::byte> high_ = slab_.bytes().last(kBytes);
  cuda::PinnedRange low_pin_{context_, low_};
  cuda::PinnedRange high_pin_{context_, high_};
};

TEST_F(DriverContract, ANewThreadHasNoContext) {
  std::thread([&] {
    CUstream stream = nullptr;
    EXPECT_EQ(api_.create_stream.unchecked(&stream, CU_STREAM_NON_BLOCKING),
              CUDA_ERROR_INVALID_CONTEXT);
  }).join();
}

TEST_F(DriverContract, AWaitTakesTheEventAsItIsAtTheCall) {
  std::ranges::fill(low_, std::byte{1});
  stall(first_.get());
  api_.copy_to_device(device_.address(), low_.data(), kBytes, first_.get());
  api_.record_event(event_.get(), first_.get());
  api_.stream_wait_event(second_.get(), event_.get(), 0U);
  api_.record_event(event_.get(), nullptr);
  api_.copy_to_host(high_.data(), device_.address(), kBytes, second_.get());
  api_.synchronize_stream(second_.get());
  EXPECT_TRUE(std::ranges::equal(high_, filled(1)));
}

TEST_F(DriverContract, AnEventNeverRecordedIsComplete) {
  EXPECT_EQ(api_.synchronize_event.unchecked(event_.get()), CUDA_SUCCESS);
}

TEST_F(DriverContract, PageableMemoryMayBeReusedOnceAnUploadIsQueued) {
  std::vector<std::byte> pageable = filled(2);
  stall(first_.get());
  api_.copy_to_device(device_.address(), pageable.data(), kBytes, first_.get());
  std::ranges::fill(pageable, std::byte{3});
  api_.synchronize_stream(first_.get());
  EXPECT_EQ(device_.read(), filled(2));
}

TEST_F(DriverContract, ACopyMayNotCrossTwoRegistrationsOrLeaveItsAllocation) {
  EXPECT_EQ(api_.copy_to_host.unchecked(&low_[kBytes / 2], device_.address(), kBytes, first_.get()),
            CUDA_ERROR_INVALID_VALUE);
  const CUdeviceptr far_past = device_.address() + (CUdeviceptr{1} << 40);
  EXPECT_EQ(api_.copy_to_host.unchecked(low_.data(), far_past, kBytes, first_.get()),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(DriverContract, MemoryIsRegisteredOnceAndUnregisteredByItsStart) {
  EXPECT_EQ(api_.register_host.unchecked(low_.data(), kBytes, CU_MEMHOSTREGISTER_PORTABLE),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  std::vector<std::byte> pageable = filled(0);
  EXPECT_EQ(api_.unregister_host.unchecked(pageable.data()), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

TEST_F(DriverContract, ABatchRunsInStreamOrderButNotOnTheDefaultStream) {
  if (api_.copy_batch.unchecked == nullptr) GTEST_SKIP() << "the driver predates CUDA 12.8";
  const auto host = reinterpret_cast<CUdeviceptr>(low_.data());
  std::array<CUdeviceptr, 2> targets = {device_.address(), device_.address() + (kBytes / 2)};
  std::array<CUdeviceptr, 2> sources = {host, host};
  std::array<std::size_t, 2> sizes = {kBytes / 2, kBytes / 2};
  CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                .srcLocHint = {},
                                .dstLocHint = {},
                                .flags = 0};
  std::size_t first_copy = 0;
  std::size_t failed = 0;
  const auto batch = [&](CUstream stream) {
    return api_.copy_batch.unchecked(targets.data(), sources.data(), sizes.data(), 2, &attributes,
                                     &first_copy, 1, &failed, stream);
  };
  EXPECT_NE(batch(nullptr), CUDA_SUCCESS);

  const DeviceBuffer fours(context_, filled(4));
  stall(first_.get());
  api_.copy_to_host(low_.data(), fours.address(), kBytes, first_.get());
  EXPECT_EQ(batch(first_.get()), CUDA_SUCCESS);
  api_.synchronize_stream(first_.get());
  EXPECT_EQ(device_.read(), filled(4));
}

TEST_F(DriverContract, AnEventIsRecordedInItsOwnContextAndAwaitedInAny) {
  if (device_count() < 2) GTEST_SKIP() << "needs two devices";
  const cuda::Context& other = held_contexts().at(1);
  const cuda::Stream stream(other);
  const cuda::Context::Scope scope(other);
  EXPECT_EQ(api_.record_event.unchecked(event_.get(), stream.get()), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_EQ(api_.stream_wait_event.unchecked(stream.get(), event_.get(), 0), CUDA_SUCCESS);
}

TEST(DriverContractAlone, ADestroyedStreamDoesNotWaitAndItsWorkStillRuns) {
  const cuda::Context& context = held_contexts().at(0);
  const cuda::Context::Scope scope(context);
  const cuda::Event done(context);
  std::promise<void> release;
  {
    const cuda::Stream stream(context);
    const auto block = [](void* gate) {
      static_cast<std::promise<void>*>(gate)->get_future().wait();
    };
    ASSERT_EQ(DRIVER(cuLaunchHostFunc)(stream.get(), block, &release), CUDA_SUCCESS);
    context.api().record_event(done.get(), stream.get());
  }
  EXPECT_FALSE(done.has_passed());
  release.set_value();
  done.synchronize();
  EXPECT_TRUE(done.has_passed());
}

}  // namespace
}  // namespace hostadam::testing
