#pragma once

#include <pthread.h>
#include <sys/types.h>
#include <unistd.h>

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

namespace hostadam {

/// Returns the one T that this process has for these constructor arguments, and makes it if there
/// is none. It is destroyed with its last holder. A forked child gets its own.
template <class T, class... Arguments>
std::shared_ptr<T> process_wide(const Arguments&... arguments) {
  static std::mutex mutex;
  static auto* const instances = [] {
    auto* none = new std::map<std::tuple<pid_t, Arguments...>, std::weak_ptr<T>>;
    const auto unlock = [] { mutex.unlock(); };
    pthread_atfork([] { mutex.lock(); }, unlock, unlock);
    return none;
  }();

  const std::scoped_lock lock(mutex);
  std::weak_ptr<T>& known = (*instances)[{getpid(), arguments...}];
  std::shared_ptr<T> instance = known.lock();
  if (!instance) known = instance = std::make_shared<T>(arguments...);
  return instance;
}

}  // namespace hostadam
