// A walk over every segment that the short-KV schedule makes.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "attention/short_keys/schedule.h"

namespace freenorm::detail {

using Segments = std::vector<SequenceSegment>;

inline constexpr int kGap = 128;

inline Segments segments_of_slice(const AttentionSchedule& schedule, int index) {
  const Slice slice = schedule.slice(index);
  int sequence = slice.sequence;
  Segments segments;
  for (auto segment = schedule.next_segment(slice, sequence); segment.exists();
       segment = schedule.next_segment(slice, sequence)) {
    EXPECT_EQ(segment.tag.slice(), index);
    segments.push_back(segment);
  }
  return segments;
}

// Joins the segments of each `slices` consecutive slices.
inline std::vector<Segments> segments_in_runs(const AttentionSchedule& schedule, int slices) {
  std::vector<Segments> runs(schedule.slices() / slices);
  for (int index = 0; index < schedule.slices(); ++index) {
    std::ranges::copy(segments_of_slice(schedule, index), std::back_inserter(runs[index / slices]));
  }
  return runs;
}

inline std::vector<Segments> segments_by_stretch(const AttentionSchedule& schedule) {
  return segments_in_runs(schedule, schedule.slices_per_stretch);
}

inline std::vector<Segments> segments_by_peer_group(const AttentionSchedule& schedule) {
  return segments_in_runs(schedule, schedule.units());
}

// The schedule itself, and the same with each queue divided in several ways.
inline std::vector<AttentionSchedule> divisions_of(AttentionSchedule schedule) {
  std::vector<AttentionSchedule> schedules;
  for (const auto& [stretches, slices] : {std::pair{1, 1}, {1, 16}, {4, 1}, {3, 5}}) {
    schedule.stretches_per_group = stretches;
    schedule.slices_per_stretch = slices;
    schedules.push_back(schedule);
  }
  return schedules;
}

inline testing::Message describe(const AttentionSchedule& schedule) {
  return testing::Message() << schedule.sequences.count << " sequences, " << schedule.peer_groups
                            << " peer groups with " << schedule.stretches_per_group
                            << " stretches of " << schedule.slices_per_stretch
                            << " slices, a gap of " << schedule.gap;
}

}  // namespace freenorm::detail
