// Strips cover every row once, and each sample finds the slots of its own runs and no others.
#include "streaming/block/row_strips.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "../support/log_uniform.h"
#include "freenorm/views.h"

namespace freenorm::detail {
namespace {

struct Slot {
  int sample;
  int rows;
};

// Walks down each strip as a row group does, and returns what it leaves in each slot.
std::map<unsigned, Slot> walk(const RowStrips& strips, const StreamingGrid& shape) {
  std::map<unsigned, Slot> slots;
  for (int strip = 0; strip < shape.parts() * shape.row_groups; ++strip) {
    int row = strips.begin(strip);
    int run_begin = row;
    int run_end = strips.run_end(row, strips.strip_rows);
    for (int left = strips.strip_rows - 1; left >= 0; --left) {
      if (++row == run_end) {
        const Slot run{strips.sample_of(run_begin), row - run_begin};
        EXPECT_EQ(strips.sample_of(row - 1), run.sample);
        EXPECT_TRUE(slots.emplace(strips.slot_of(row - 1), run).second);
        run_begin = row;
        run_end = strips.run_end(row, left);
      }
    }
  }
  return slots;
}

void expect_whole_samples(std::int64_t samples, std::int64_t sample_rows,
                          const StreamingGrid& shape) {
  const RowStrips strips = RowStrips::of(shape, samples * sample_rows, samples);
  std::map<unsigned, Slot> slots = walk(strips, shape);
  EXPECT_EQ(strips.slots(), slots.rbegin()->first + 1);
  EXPECT_LT(strips.slots(), samples + std::int64_t{shape.parts()} * shape.row_groups);
  for (int sample = 0; sample < samples; ++sample) {
    int rows = 0;
    for (unsigned slot = strips.first_slot(sample); slot < strips.end_slot(sample); ++slot) {
      const auto written = slots.extract(slot);
      ASSERT_TRUE(written && written.mapped().sample == sample) << slot;
      rows += written.mapped().rows;
    }
    ASSERT_EQ(rows, sample_rows);
  }
  EXPECT_TRUE(slots.empty());
}

TEST(RowStrips, TheSlotsOfASampleHoldEachOfItsRowsOnce) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const std::int64_t samples = 1 + log_uniform(6, random);
    const std::int64_t sample_rows = 1 + log_uniform(9, random);
    const std::int64_t columns = 8 + 8 * log_uniform(10, random);
    const auto sms = static_cast<int>(1 + log_uniform(6, random));
    SCOPED_TRACE(testing::Message()
                 << samples << " x " << sample_rows << " x " << columns << " on " << sms << " SMs");
    expect_whole_samples(samples, sample_rows,
                         StreamingGrid::of(samples * sample_rows, columns, Access::kChunks, sms));
  }
}

// Overflow is an error in a constant expression.
TEST(RowStrips, TheMostRowsOverflowNothing) {
  constexpr StreamingGrid kShape = StreamingGrid::of(kMaxExtent, 8, Access::kChunks, 256);
  constexpr int kLast = kShape.parts() * kShape.row_groups - 1;
  constexpr RowStrips kOfOneSample = RowStrips::of(kShape, kMaxExtent, 1);
  constexpr int kEnd = kOfOneSample.run_end(kOfOneSample.begin(kLast), kOfOneSample.strip_rows);
  EXPECT_GE(kEnd, kMaxExtent);
  constexpr RowStrips kOfSingleRows = RowStrips::of(kShape, kMaxExtent, kMaxExtent);
  constexpr std::int64_t kSlots = kOfSingleRows.slots();
  EXPECT_GT(kSlots, kMaxExtent);
}

TEST(RowStrips, TheSamplesOfAnEmptyMatrixHaveNoSlots) {
  const RowStrips strips = RowStrips::of(StreamingGrid::of(0, 64, Access::kChunks, 8), 0, 3);
  EXPECT_EQ(strips.slots(), 0);
  EXPECT_EQ(strips.first_slot(2), strips.end_slot(2));
}

}  // namespace
}  // namespace freenorm::detail
