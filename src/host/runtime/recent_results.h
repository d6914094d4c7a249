// A bounded cache for the answers to slow questions.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace freenorm::detail {

// It takes no lock, so declare it thread_local. When it is full, the oldest result makes room.
template <class Key, class Value>
class RecentResults {
 public:
  static constexpr std::size_t kCapacity = 64;

  // Returns the result for `key`, from `compute()` if there is none yet. `key` may be a tuple of
  // references, which is copied only then. If `compute` throws, nothing is kept.
  template <class KeyView, class Compute>
  Value get(const KeyView& key, Compute compute) {
    for (const auto& [known, value] : entries_) {
      if (known == key) {
        return value;
      }
    }
    std::pair<Key, Value> entry{key, compute()};
    if (entries_.size() < kCapacity) {
      return entries_.emplace_back(std::move(entry)).second;
    }
    auto& replaced = entries_[std::exchange(oldest_, (oldest_ + 1) % kCapacity)];
    replaced = std::move(entry);
    return replaced.second;
  }

 private:
  std::vector<std::pair<Key, Value>> entries_;
  std::size_t oldest_ = 0;
};

}  // namespace freenorm::detail
