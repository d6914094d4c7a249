// Estimates the time of each way to split, and takes the least.
#include "host/attention/planning/split_planner.h"

#include <algorithm>
#include <cmath>

#include "host/attention/planning/planner.h"
#include "host/attention/planning/work_estimates.h"

namespace freenorm::detail {
namespace {

// This bounds the memory of the parts, since a slot leaves at most 128 KB.
constexpr int kMostSlotsPerSm = 8;
constexpr double kLittleMemory = 8 << 20;  // Bytes of parts that even a small call may take.
// The estimates are rough, so each further split must promise this share of the time.
constexpr double kLeastGain = 0.03;

// Times in microseconds, as measured on an H100 and an H200 with heads of 128.
struct PassTimes {
  double start;         // Of a slot.
  double step;          // A KV block going forward, and a tile of queries going backward.
  double merge;         // Of all results, however small.
  double crowding = 1;  // How many times as long a step takes while every SM has a slot.
};

constexpr PassTimes kForward{.start = 2, .step = 1.45, .merge = 3};
// Seven in ten SMs already read as fast as the memory can.
constexpr PassTimes kDecode{.start = 0.7, .step = 1.4, .merge = 1.5, .crowding = 1 / 0.7};
constexpr PassTimes kBackward{.start = 5, .step = 2, .merge = 6};
constexpr double kSmallHeadStep = 0.65;             // As a share of a large head's.
constexpr double kPartBytesPerMicrosecond = 1.5e6;  // Each byte is written, and read again.
constexpr double kWorkApart = 10;
// Unequal slots end raggedly. The last SM is busy for this share of a long slot after the average.
constexpr double kRaggedEnd = 0.7;

double fp32_bytes(const ConstHeads& view) {
  return static_cast<double>(view.batch * view.tokens * view.heads * view.head_size) *
         sizeof(float);
}

class SplitTimes {
 public:
  SplitTimes(PassTimes pass, const WorkTileList& list, double part_bytes, const ConstHeads& q,
             const DeviceFacts& device)
      : pass_(pass),
        work_tiles_(static_cast<double>(busy_tiles(list, kWorkTileRows))),
        sms_(device.sm_count),
        part_(part_bytes / kPartBytesPerMicrosecond) {
    pass_.step *= q.head_size <= kSmallHead ? kSmallHeadStep : 1;
    double most = work_tiles_ > 0 ? kMostSlotsPerSm * sms_ / work_tiles_ : 1;
    if (work_tiles_ >= sms_) {  // Splits can then only even out the end, for little memory.
      most = std::min(most, std::max(fp32_bytes(q), kLittleMemory) / part_bytes);
    }
    most_splits_ = static_cast<int>(most);
  }

  [[nodiscard]] int most_splits() const { return most_splits_; }

  // The longest slot has `steps`, and the average one `fill` times as many.
  [[nodiscard]] double time(int splits, double steps, double fill) const {
    return kernel_time(work_tiles_ * splits / sms_, steps, fill) +
           (splits > 1 ? pass_.merge + splits * part_ : 0);
  }

 private:
  [[nodiscard]] double kernel_time(double waves, double steps, double fill) const {
    const double longest = pass_.start + steps * pass_.step;
    if (waves <= 1) {
      return longest;
    }
    if (fill != 1) {
      return waves * (pass_.start + fill * steps * pass_.step) + kRaggedEnd * longest;
    }
    const double full_waves = std::floor(waves);
    const double last_wave =
        waves > full_waves ? std::max((waves - full_waves) * pass_.crowding, 1.0) : 0;
    return longest * (full_waves * pass_.crowding + last_wave);
  }

  PassTimes pass_;
  double work_tiles_;
  double sms_;
  double part_;
  int most_splits_;
};

// Varlen sequences are taken to have any length up to twice their mean.
constexpr double kVarlenFill = 0.5;

// The most tiles of `width` that a work tile sees of the other side.
double most_tiles_seen(const Sequences& other, Window window, int width) {
  const double longest = rows_seen(other, window) / (other.is_varlen() ? kVarlenFill : 1);
  return std::ceil(std::min<double>(longest, other.rows) / width);
}

// The average work tile's share of the steps of the longest.
double fill_of(const AttentionInputs& inputs, const Sequences& other) {
  constexpr double kMaskedFill = 0.6;
  if (other.is_varlen()) {
    return kVarlenFill;
  }
  if (inputs.mask) {
    return kMaskedFill;
  }
  const auto [left, right] = inputs.window;
  const bool is_triangle = (left == Window::kUnbounded) != (right == Window::kUnbounded);
  const auto [shorter, longer] = std::minmax(inputs.q.tokens, inputs.k.tokens);
  return is_triangle && shorter > kWorkTileRows
             ? 1 - 0.5 * static_cast<double>(shorter) / static_cast<double>(longer)
             : 1;
}

// Keeps the fastest. Candidates come in the order of their counts.
class BestSplits {
 public:
  explicit BestSplits(double unsplit_time) : time_(unsplit_time) {}

  void consider(LongSplits splits, double time) {
    if (time < (1 - kLeastGain) * time_) {
      winner_ = splits;
      time_ = time;
    }
  }

  [[nodiscard]] LongSplits winner() const { return winner_; }

 private:
  LongSplits winner_;
  double time_;
};

// `penalty` is a time that only splitting costs.
LongSplits splits_of_keys(PassTimes pass, const AttentionInputs& inputs, double penalty,
                          const DeviceFacts& device) {
  const SplitTimes times(pass, forward_work_tiles(inputs), fp32_bytes(inputs.q), inputs.q, device);
  const Sequences keys = keys_of(inputs);
  const double kv_blocks = most_tiles_seen(keys, inputs.window, kKvBlockKeys);
  const double fill = fill_of(inputs, keys);
  BestSplits best(times.time(1, kv_blocks, fill) - penalty);
  for (int splits = 2; splits <= std::min<double>(times.most_splits(), kv_blocks); ++splits) {
    best.consider({.of_tokens = splits}, times.time(splits, std::ceil(kv_blocks / splits), fill));
  }
  return best.winner();
}

}  // namespace

LongSplits forward_splits(const AttentionInputs& inputs, bool moves_work_apart,
                          const DeviceFacts& device) {
  return splits_of_keys(kForward, inputs, moves_work_apart ? kWorkApart : 0, device);
}

int decode_splits(const AttentionInputs& inputs, const DeviceFacts& device) {
  return splits_of_keys(kDecode, inputs, 0, device).count();
}

// The heads are shared out first, since each has the same work. The shares of the queries are the
// same for every KV block, so a narrow window would leave most of them empty.
LongSplits backward_splits(const AttentionInputs& inputs, const DeviceFacts& device) {
  const SplitTimes times(kBackward, backward_work_tiles(inputs), 2 * fp32_bytes(inputs.k), inputs.q,
                         device);
  const auto group = static_cast<int>(inputs.q.heads / inputs.k.heads);
  const Sequences queries = queries_of(inputs);
  const double all_tiles = most_tiles_seen(queries, {}, kTileRows);
  const double tiles_seen = most_tiles_seen(queries, inputs.window, kTileRows);
  const double fill = fill_of(inputs, queries);
  BestSplits best(times.time(1, group * tiles_seen, fill));
  for (int count = 2; count <= std::min<double>(times.most_splits(), group * all_tiles); ++count) {
    const LongSplits splits{.of_tokens = std::max(count / group, 1),
                            .of_heads = std::min(count, group)};
    if (splits.count() == count && group % splits.of_heads == 0) {
      const int heads = group / splits.of_heads;
      const double tiles = std::min(tiles_seen, std::ceil(all_tiles / splits.of_tokens));
      best.consider(splits, times.time(count, heads * tiles, fill));
    }
  }
  return best.winner();
}

}  // namespace freenorm::detail
