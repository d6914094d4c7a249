// Gives the queues their memory and their key.
#include "scheduler/work_queues.h"

#include <random>

namespace freenorm::detail {

WorkQueues WorkQueues::in(void* memory) const {
  // The key is random, so that no data that was left in a workspace can be made to match it.
  static const std::uint64_t process_key = [] {
    std::random_device random;
    return std::uniform_int_distribution<std::uint64_t>(1)(random);
  }();
  WorkQueues placed = *this;
  placed.gate = static_cast<Gate*>(memory);
  placed.key = process_key;
  return placed;
}

}  // namespace freenorm::detail
