// A walk over every segment that the short-KV schedule makes.
#pragma once

#include <vector>

#include "attention/short_keys/schedule.h"

namespace freenorm::detail {

using Segments = std::vector<SequenceSegment>;

inline constexpr int kGap = 128;

inline std::vector<Segments> segments_by_peer_group(const AttentionSchedule& schedule) {
  std::vector<Segments> segments(schedule.peer_groups);
  for (int peer_group = 0; peer_group < schedule.peer_groups; ++peer_group) {
    schedule.for_each_segment(schedule.work_range(peer_group), [&](SequenceSegment segment) {
      segments[peer_group].push_back(segment);
    });
  }
  return segments;
}

}  // namespace freenorm::detail
