// The steps of the other side that a CTA's rows see, in the order in which it takes them.
#pragma once

#include <algorithm>
#include <climits>

#include "attention/masks/block_mask.h"
#include "attention/splits.h"

namespace freenorm::detail {

struct Step {
  static constexpr int kNoHead = INT_MAX;

  int head;  // The head of q. The step after the last has none.
  int position;
  std::uint32_t bit_set;  // That of the mask's tile in which the step lies.
};

// What a CTA's rows may see.
struct Sight {
  WindowMask window;
  int sequence;
  Range rows;
  int columns;  // The length of the other side.
  Range heads;
};

// Goes through the heads, and in each through the mask's tiles that are not empty, from the last.
// Splits take equal runs of these tiles. A whole warp calls each member.
template <int kWidth, int kTileColumns>
class StepWalk {
 public:
  FREENORM_HOST_DEVICE StepWalk(const MaskSide<kTileColumns>& side, const Sight& sight, Split split)
      : side_(side),
        list_(side.list_of(sight.sequence, sight.rows.begin)),
        steps_(sight.window.tiles_seen(sight.rows, sight.columns, kWidth)),
        places_(side.places(list_, {steps_.begin / kSteps, ceil_div(steps_.end, kSteps)})) {
    const Range tiles = split.share_of({0, sight.heads.size() * places_.size()});
    tiles_left_ = tiles.size();
    head_ = sight.heads.begin + tiles.begin / std::max(places_.size(), 1);
    place_ = places_.begin + tiles.begin % std::max(places_.size(), 1);
    enter_tile();
  }

  [[nodiscard]] FREENORM_HOST_DEVICE Step step() const {
    return {head_, first_position(step_, kWidth), bit_set_};
  }

  FREENORM_HOST_DEVICE void advance() {
    ++step_;
    if (step_ % kSteps == 0 || step_ == steps_.end) {
      enter_tile();
    }
  }

 private:
  static constexpr int kSteps = kTileColumns / kWidth;

  FREENORM_HOST_DEVICE void enter_tile() {
    if (tiles_left_-- == 0) {
      head_ = Step::kNoHead;
      return;
    }
    if (place_ == places_.end) {
      place_ = places_.begin;
      ++head_;
    }
    const MaskTile tile = side_.at(list_, place_++);
    step_ = std::max(tile.index * kSteps, steps_.begin);
    bit_set_ = side_.bits_to_apply(list_, tile, head_);
  }

  const MaskSide<kTileColumns>& side_;
  int list_;
  Range steps_;  // Those that the window leaves.
  Range places_;
  int tiles_left_ = 0;
  int head_ = 0;
  int place_ = 0;  // That of the next tile.
  int step_ = 0;
  std::uint32_t bit_set_ = kNoBits;
};

}  // namespace freenorm::detail
