// A walk over every piece that the short-KV schedule makes.
#pragma once

#include <vector>

#include "attention/short_keys/schedule.h"

namespace freenorm::detail {

using Pieces = std::vector<Piece>;

inline constexpr int kGap = 128;

inline std::vector<Pieces> pieces_by_team(const AttentionSchedule& schedule) {
  std::vector<Pieces> pieces(schedule.teams);
  for (int team = 0; team < schedule.teams; ++team) {
    schedule.for_each_piece(schedule.share(team),
                            [&](Piece piece) { pieces[team].push_back(piece); });
  }
  return pieces;
}

}  // namespace freenorm::detail
