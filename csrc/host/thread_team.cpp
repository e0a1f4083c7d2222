#include "host/thread_team.h"

#include <oneapi/tbb/global_control.h>
#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>

namespace hostadam {
namespace {

bool tbb_is_usable() {
  static const pid_t first_user = getpid();
  return getpid() == first_user;
}

}  // namespace

ThreadTeam::ThreadTeam(int most_threads) : most_threads_(most_threads) {
  if (most_threads < 0) {
    throw std::invalid_argument("num_threads is " + std::to_string(most_threads));
  }
}

ThreadTeam::~ThreadTeam() {
  if (arena_ && !tbb_is_usable()) std::ignore = arena_.release();
}

int ThreadTeam::size() const {
  if (most_threads_ == 1 || !tbb_is_usable()) return 1;
  const auto limit = static_cast<int>(
      tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism));
  return most_threads_ == 0 ? limit : std::min(most_threads_, limit);
}

tbb::task_arena* ThreadTeam::started_arena() {
  if (!arena_ && size() > 1) arena_ = std::make_unique<tbb::task_arena>(size());
  return arena_ && tbb_is_usable() ? arena_.get() : nullptr;
}

}  // namespace hostadam
