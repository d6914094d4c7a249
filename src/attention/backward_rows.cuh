// The backward kernel's last warpgroup: it loads each tile, and readies it for the tensor cores.
//
//   n      = (q - mean) * rstd * gain + bias
//   grad_z = the post-norm's backward pass over grad_output
#pragma once

#include "attention/backward_storage.cuh"
#include "attention/token_writer.cuh"

namespace freenorm::detail {

// One warp's 16 rows. With few registers, it goes through them a strip at a time.
template <class Element>
class RowPreparer {
 public:
  FREENORM_DEVICE RowPreparer(const AttentionParams& params, const AttentionBackwardParams& grads,
                              BackwardStorage& storage, const HeadExchange& exchange, Peers team,
                              int warp)
      : params_(params),
        grads_(grads),
        storage_(storage),
        exchange_(exchange),
        stages_(storage.stage_ring()),
        loads_(storage.stage_ring()),
        keys_(storage.key_ring()),
        team_(team),
        warp_(warp % kWarpsPerGroup) {}

  FREENORM_DEVICE void run(Share share) {
    storage_.grad_post_gain[warp_].clear();
    params_.schedule.for_each_piece(share, [&](Piece piece) FREENORM_INLINE_LAMBDA {
#pragma unroll 1
      for (int row = piece.begin; row < piece.end; row += kTileRows) {
        const BackwardTicket ticket{piece.sequence,        row,
                                    piece.end - row,       row == piece.begin,
                                    piece.starts_sequence, piece.ends_sequence};
        if (is_producer()) {
          load_tile(ticket);
        }
        prepare(ticket);
        if (is_producer() && ticket.starts_piece) {  // The last piece is about to release its keys.
          keys_.produce(2 * kKeysBytes,
                        [&](Stage stage) { for_each_key_box(ticket.sequence, into(stage)); });
        }
      }
    });
    if (is_producer()) {
      loads_.produce(0, [&](Stage) { storage_.tickets[loads_.latest()] = {}; });
    }
    stages_.take();
    pass_on();

    if (grads_.post_gain_parts != nullptr) {
      storage_.grad_post_gain[warp_].write(parameter_part(grads_.post_gain_parts, team_, warp_));
    }
    if (grads_.needs_grad_q()) {
      zero_padding(grads_.padded, params_.schedule.sequences, team_.rank,
                   team_.team * kWarpGroupSize + threadIdx.x % kWarpGroupSize,
                   params_.schedule.teams * kWarpGroupSize);
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool is_producer() const { return warp_ == 0; }

  // Calls `function(map, corner, its place in a stage)`.
  template <class Function>
  FREENORM_DEVICE void for_each_tile_box(int sequence, int row, Function function) const {
    const int entry = params_.schedule.sequences.batch_entry(sequence);
#pragma unroll
    for (int box = 0; box < kHeadBoxes; ++box) {
      const HeadCorner corner{entry, team_.rank, row, box * kBoxEdge};
      function(grads_.grad_output, corner, offsetof(TileStage, grad_output) + box * kBoxBytes);
      if (params_.has_post_norm) {
        function(grads_.normalized, corner, offsetof(TileStage, grad_z) + box * kBoxBytes);
      }
      function(params_.q, corner, offsetof(TileStage, q) + box * kBoxBytes);
    }
  }

  template <class Function>
  FREENORM_DEVICE void for_each_key_box(int sequence, Function function) const {
#pragma unroll 1
    for (int box = 0; box < kHeadBoxes * kKeyBoxes; ++box) {
      const HeadCorner corner{sequence, team_.rank, box % kKeyBoxes * kBoxEdge,
                              box / kKeyBoxes * kBoxEdge};
      function(params_.k, corner, box * kBoxBytes);
      function(params_.v, corner, kKeysBytes + box * kBoxBytes);
    }
  }

  FREENORM_DEVICE void load_tile(BackwardTicket ticket) {
    loads_.produce((params_.has_post_norm ? 3 : 2) * kTileBytes, [&](Stage stage) {
      for_each_tile_box(ticket.sequence, ticket.row, into(stage));
      storage_.tickets[loads_.latest()] = ticket;
      prefetch_after(ticket);
    });
  }

  // There is no room to load further ahead, so what will probably come next waits in L2.
  FREENORM_DEVICE void prefetch_after(BackwardTicket ticket) const {
    const auto prefetch = [](const CUtensorMap& map, HeadCorner corner, int) {
      prefetch_head_box_to_l2(map, corner);
    };
    if (ticket.starts_piece) {
      for_each_key_box(ticket.sequence, prefetch);
    }
    const bool wraps = ticket.rows <= kTileRows && !params_.schedule.sequences.is_packed();
    for_each_tile_box(ticket.sequence + (wraps ? 1 : 0),
                      wraps ? 0 : ticket.row + min(ticket.rows, kTileRows), prefetch);
  }

  static FREENORM_DEVICE auto into(Stage stage) {
    return [=](const CUtensorMap& map, HeadCorner corner, int place) {
      load_head_box(map, corner, stage.data + place, *stage.full);
    };
  }

  FREENORM_DEVICE void prepare(BackwardTicket ticket) {
    const int row = warp_ * kWarpRows + own_row(fresh_lane_index());
    const auto saved = [&](const float* statistic) {
      return statistic != nullptr && row < ticket.rows
                 ? statistic[params_.schedule.sequences.token(ticket.sequence, ticket.row + row)]
                 : 0;
    };
    const RowScaling scaling{saved(grads_.statistics.pre_mean), saved(grads_.statistics.pre_rstd)};
    const float post_rstd = saved(grads_.statistics.post_rstd);

    stage_ = reinterpret_cast<TileStage*>(stages_.take());
    if (const int rows = ticket.rows - warp_ * kWarpRows; rows < kWarpRows) {
      clear_rows_from(rows);
    }
    Sums sums;
    if (params_.has_post_norm) {
      sums = measure();
      exchange_.send(sums);
    }
    if (quad_lane() < kHalves) {
      storage_.scalings[stages_.latest()][row] = scaling;
    }
    params_.has_pre_norm ? normalize(scaling) : copy(stage_->q, stage_->n);
    params_.has_post_norm ? differentiate(exchange_.receive(sums), post_rstd)
                          : copy(stage_->grad_output, stage_->grad_z);
    pass_on();
  }

  FREENORM_DEVICE void pass_on() const {
    hand_to_copy_engine();  // And to the tensor cores.
    in_one_lane([&] { storage_.prepared[stages_.latest()].arrive(); });
  }

  // They are another sequence's or padding, and may hold a NaN.
  FREENORM_DEVICE void clear_rows_from(int first) const {
    constexpr int kBoxes = offsetof(TileStage, n) / kBoxBytes;
    constexpr int kLineChunks = kLineBytes / sizeof(uint4);
    auto* chunks = reinterpret_cast<uint4*>(stage_->q + warp_ * kPanelBytes);
#pragma unroll 1
    for (int chunk = max(first, 0) * kLineChunks + lane_index(); chunk < kWarpRows * kLineChunks;
         chunk += kWarpSize) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        chunks[box * kBoxBytes / sizeof(uint4) + chunk] = {};
      }
    }
    __syncwarp();
  }

  // Calls `function(panel_of, place, first_group)`, where `panel_of(tile)` has that strip at
  // `place`.
  template <class Function>
  FREENORM_DEVICE void for_each_place(Function function) const {
    constexpr int kGroups = Panel<Element>::kGroups;
#pragma unroll 1
    for (int box = 0; box < kHeadBoxes; ++box) {
      const auto panel_of = [&](std::byte* tile) {
        return Panel<Element>(tile + box * kBoxBytes + warp_ * kPanelBytes);
      };
#pragma unroll
      for (int place = 0; place < kGroups; place += Strip::kGroups) {
        function(panel_of, place, box * kGroups + place);
      }
    }
  }

  // The same, with `function(gradient, normalized, ...)` for the post-norm's output before its
  // gain.
  template <class Function>
  FREENORM_DEVICE void for_each_gradient(Function function) const {
    with_flag(has_affine(params_.post_norm), [&](auto has_gain) {
      for_each_place([&](auto panel_of, int place, int group) {
        Strip gradient = panel_of(stage_->grad_output).read(place);
        if constexpr (has_gain) {
          storage_.norms.post_gain.scale(gradient, group);
        }
        function(gradient, panel_of(stage_->grad_z).read(place), panel_of(stage_->grad_z), place);
      });
    });
  }

  // The sums of the gradient times the normalized rows, as `values`, and of those rows' squares.
  FREENORM_DEVICE Sums measure() const {
    if (grads_.post_gain_parts != nullptr) {
      for_each_place([&](auto panel_of, int place, int group) {
        storage_.grad_post_gain[warp_].add(
            panel_of(stage_->grad_output).read(place) * panel_of(stage_->grad_z).read(place),
            group);
      });
    }
    PerRow<float> products{};
    PerRow<float> squares{};
    for_each_gradient([&](Strip gradient, Strip normalized, Panel<Element>, int) {
      add_products(products, gradient, normalized);
      add_products(squares, normalized, normalized);
    });
    return {own_row_sum(products), own_row_sum(squares)};
  }

  FREENORM_DEVICE void differentiate(Sums token, float rstd) const {
    const auto count = static_cast<float>(params_.exchange.columns);
    const SegmentSums sums{{.products = token.values}, {.squares = token.squares}};
    const PerRow<InputGradient> formula = share_in_quad(
        input_gradient(sums.corrected(count, rstd, params_.post_norm.eps), count, rstd));
    for_each_gradient([&](Strip gradient, Strip normalized, Panel<Element> grad_z, int place) {
      grad_z.write(apply(formula, gradient, normalized), place);
    });
  }

  FREENORM_DEVICE void normalize(RowScaling own) const {
    const PerRow<RowScaling> rows = share_in_quad(own);
    with_flag(has_affine(params_.pre_norm), [&](auto has_parameters) {
      for_each_place([&](auto panel_of, int place, int group) {
        Strip strip = normalized(panel_of(stage_->q).read(place), rows);
        if constexpr (has_parameters) {
          storage_.norms.apply_pre_affine(strip, group);
        }
        panel_of(stage_->n).write(strip, place);
      });
    });
  }

  FREENORM_DEVICE void copy(std::byte* from, std::byte* to) const {
    for_each_place([&](auto panel_of, int place, int) {
      panel_of(to).write(panel_of(from).read_packed(place), place);
    });
  }

  const AttentionParams& params_;
  const AttentionBackwardParams& grads_;
  BackwardStorage& storage_;
  HeadExchange exchange_;
  StageRing stages_;
  StageRing loads_;  // This and the next are the producer's.
  StageRing keys_;
  Peers team_;
  int warp_;
  TileStage* stage_ = nullptr;
};

}  // namespace freenorm::detail
