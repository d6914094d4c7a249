// The backward kernel's last warpgroup: it loads each tile, and readies it for the tensor cores.
//
//   n      = (q - mean) * rstd * gain + bias
//   grad_z = the post-norm's backward pass over grad_output
#pragma once

#include "attention/pair_math.cuh"
#include "attention/short_keys/backward_storage.cuh"
#include "attention/widen.cuh"
#include "hopper/elect.cuh"
#include "hopper/panel.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// Prepares one warp's 16 rows. The warp has few registers, so it goes through them a box at a time.
template <class Element, bool kIsBare, bool kHasKvBlocks>
class RowPreparer {
 public:
  FREENORM_DEVICE RowPreparer(const ShortKeysParams& params, const ShortKeysGradients& grads,
                              BackwardStorage& storage, const BackwardExchange& exchange, int head,
                              int warp)
      : params_(params),
        grads_(grads),
        storage_(storage),
        exchange_(exchange),
        stages_(storage.tile_pipeline()),
        head_(head),
        warp_(warp % kWarpsPerGroup) {}

  FREENORM_DEVICE void run() {
    for_each_box([&](int box) { storage_.grad_post_gain[warp_][box].clear(); });
    if (is_scheduler()) {
      post_segment();
    }
#pragma unroll 1
    for (std::uint32_t count = 0;; ++count) {
      const SequenceSegment segment = storage_.segments.take(count);
      if (!segment.exists()) {
        break;
      }
      prepare(segment, count);
    }
    if (is_producer()) {
      produce({}, 0, [](Stage) {});
    }
    stages_.consumer_wait();
    pass_on();
    if (is_scheduler()) {
      Scheduler::leave(params_.queues);
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE NormOptions options() const {
    return params_.options.known<kIsBare>();
  }
  [[nodiscard]] FREENORM_DEVICE bool is_producer() const { return warp_ == 0; }
  [[nodiscard]] FREENORM_DEVICE bool is_scheduler() const { return warp_ == 1; }

  FREENORM_DEVICE void post_segment() const {
    storage_.source.post_next(params_, storage_.segments, clearing_parts(params_, grads_, head_));
  }

  FREENORM_DEVICE void prepare(SequenceSegment segment, std::uint32_t count) {
    BackwardTileInfo info{segment.sequence, segment.begin, segment.end - segment.begin,
                          segment.tag.known<kHasKvBlocks>()};
#pragma unroll 1
    for (; info.rows > 0; info = info.next()) {
      if (is_producer()) {
        load_tile(info, segment.begin);
      } else if (is_scheduler() && info.rows <= kTileRows) {
        post_segment();  // The warp would otherwise wait for the tile to land.
      }
      prepare(info);
      if (is_producer() && info.tag.starts_segment()) {
        // The previous segment is about to release its keys.
        storage_.keys.produce(as_uniform(count), 2 * kKeysBytes, [&](Barrier& full) {
          for_each_key_box(info.sequence, info.first_key(), into({storage_.k, &full}));
        });
      }
    }
    const int warp = threadIdx.x / kWarpSize % kWarpsPerGroup;  // warp_ would take a register.
    const ParameterPart part(params_, info.tag.slice(), head_, warp);
    for_each_box([&](int box) {
      ColumnTotals<kBoxColumns>& totals = storage_.grad_post_gain[warp][box];
      info.has_first_keys() ? part.take(totals, box, grads_.post_gain_parts) : totals.clear();
    });
  }

  // Calls `function(map, coord, its place in a stage)`.
  template <class Function>
  FREENORM_DEVICE void for_each_tile_box(int sequence, int row, Function function) const {
    const int entry = params_.schedule.sequences.batch_entry(sequence);
#pragma unroll
    for (int box = 0; box < kHeadBoxes; ++box) {
      const HeadCoord coord{entry, head_, row, box * kBoxColumns};
      function(grads_.grad_output, coord, offsetof(TileStage, grad_output) + box * kBoxBytes);
      if (options().has_post_norm) {
        function(grads_.normalized, coord, offsetof(TileStage, grad_z) + box * kBoxBytes);
      }
      function(params_.q, coord, offsetof(TileStage, q) + box * kBoxBytes);
    }
  }

  template <class Function>
  FREENORM_DEVICE void for_each_key_box(int sequence, int first_key, Function function) const {
#pragma unroll 1
    for (int box = 0; box < kHeadBoxes * kKeyBoxes; ++box) {
      const HeadCoord coord{sequence, head_, first_key + box % kKeyBoxes * kBoxRows,
                            box / kKeyBoxes * kBoxColumns};
      function(params_.k, coord, box * kBoxBytes);
      function(params_.v, coord, kKeysBytes + box * kBoxBytes);
    }
  }

  // Fills the stage that the warp will wait for next.
  template <class Start>
  FREENORM_DEVICE void produce(BackwardTileInfo info, std::uint32_t bytes, Start start) const {
    Pipeline loads = stages_;
    loads.produce(bytes, [&](Stage stage) {
      start(stage);
      storage_.tile_infos[loads.latest()] = info;
    });
  }

  FREENORM_DEVICE void load_tile(BackwardTileInfo info, int segment_begin) const {
    produce(info, (options().has_post_norm ? 3 : 2) * kTileBytes, [&](Stage stage) {
      for_each_tile_box(info.sequence, info.row, into(stage));
      prefetch_after(info, segment_begin);
    });
  }

  // There is no room to load further ahead, so what will probably come next waits in L2.
  FREENORM_DEVICE void prefetch_after(BackwardTileInfo info, int segment_begin) const {
    const auto prefetch = [](const CUtensorMap& map, HeadCoord coord, int) {
      tma_prefetch_head(map, coord);
    };
    int sequence = info.sequence;
    int row = info.row + min(info.rows, kTileRows);
    if (info.rows <= kTileRows) {
      const bool repeats = kHasKvBlocks && info.tag.kv_block() + 1 < params_.kv_blocks;
      sequence += repeats ? 0 : 1;
      row = repeats ? segment_begin : params_.schedule.sequences.is_varlen() ? row : 0;
      for_each_key_box(sequence, repeats ? info.first_key() + kKvBlockKeys : 0, prefetch);
    }
    for_each_tile_box(sequence, row, prefetch);
  }

  static FREENORM_DEVICE auto into(Stage stage) {
    return [=](const CUtensorMap& map, HeadCoord coord, int place) {
      tma_load_head(map, coord, stage.data + place, *stage.full);
    };
  }

  FREENORM_DEVICE void prepare(BackwardTileInfo info) {
    const int row = warp_ * kWarpRows + own_row(fresh_lane_index());
    const auto saved = [&](const float* statistic) {
      return statistic != nullptr && row < info.rows
                 ? statistic[params_.schedule.sequences.token(info.sequence, info.row + row)]
                 : 0;
    };
    const RowScaling scaling{saved(grads_.statistics.pre_mean), saved(grads_.statistics.pre_rstd)};
    const float post_rstd = saved(grads_.statistics.post_rstd);

    stage_ = reinterpret_cast<TileStage*>(stages_.consumer_wait());
    if (const int rows = info.rows - warp_ * kWarpRows; rows < kWarpRows) {
      clear_rows_from(rows);
    }
    Sums sums;
    if (options().has_post_norm) {
      sums = measure();
      exchange_.send(sums);
    }
    storage_.scalings[stages_.latest()][row] = scaling;
    options().has_pre_norm ? normalize(scaling) : copy(stage_->q, stage_->n);
    options().has_post_norm ? differentiate(exchange_.receive(sums), post_rstd)
                            : copy(stage_->grad_output, stage_->grad_z);
    pass_on();
  }

  FREENORM_DEVICE void pass_on() const {
    tma_store_fence();  // Lets the tensor cores read the prepared rows.
    elect_one([&] { storage_.prepared[stages_.latest()].arrive(); });
  }

  // Zeroes the warp's rows from `first` on. They are padding or belong to another sequence, and may
  // hold a NaN.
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

  // Calls `function(box)` for each box of the head. Each call reads all that it needs before it
  // writes, which overlaps the loads.
  template <class Function>
  static FREENORM_DEVICE void for_each_box(Function function) {
#pragma unroll 1
    for (int box = 0; box < kHeadBoxes; ++box) {
      function(box);
    }
  }

  [[nodiscard]] FREENORM_DEVICE Panel<Element> panel_of(std::byte* tile, int box) const {
    return Panel<Element>(tile + box * kBoxBytes + warp_ * kPanelBytes);
  }

  // Calls `function(gradient, normalized, box, first_group)` for each packed strip of grad_output
  // and of the post-norm's normalized rows.
  template <class Function>
  FREENORM_DEVICE void for_each_gradient(Function function) const {
    for_each_box([&](int box) {
      const Panel<Element> gradient = panel_of(stage_->grad_output, box);
      const Panel<Element> normalized = panel_of(stage_->grad_z, box);
#pragma unroll
      for (int group = 0; group < gradient.kGroups; group += 2 * Strip::kGroups) {
        const int next = group + Strip::kGroups;
        const PackedStrip strips[] = {gradient.read_packed(group), normalized.read_packed(group),
                                      gradient.read_packed(next), normalized.read_packed(next)};
        function(strips[0], strips[1], box, group);
        function(strips[2], strips[3], box, next);
      }
    });
  }

  [[nodiscard]] FREENORM_DEVICE Strip times_gain(Strip strip, int box, int first_group) const {
    storage_.norms.post_gain.template part<kBoxColumns>(box).scale(strip, first_group);
    return strip;
  }

  // Returns the row's sum of gradient times normalized value as `values`, and its sum of squared
  // normalized values as `squares`.
  FREENORM_DEVICE Sums measure() const {
    if (kIsBare || (!options().has_post_gain && grads_.post_gain_parts == nullptr)) {
      constexpr int kDistance = offsetof(TileStage, grad_z) - offsetof(TileStage, grad_output);
      const int lane = fresh_lane_index();
      RowDotsAndSquares<Element> sums;
#pragma unroll
      for (int group = 0; group < Panel<Element>::kGroups; ++group) {
        const auto in_box = [&](int box) {
          return panel_of(stage_->grad_output, box).read_with(kDistance, group, lane);
        };
        sums.add(in_box(0), in_box(1));
      }
      return {sums.dots().own(), sums.squares().own()};
    }
    PerRow<float> products{};
    PerRow<float> squares{};
    for_each_gradient([&](PackedStrip packed_gradient, PackedStrip packed, int box, int group) {
      const Strip gradient = widen<Element>(packed_gradient);
      const Strip normalized = widen<Element>(packed);
      storage_.grad_post_gain[warp_][box].add(gradient * normalized, group);
      add_products(products, times_gain(gradient, box, group), normalized);
      add_products(squares, normalized, normalized);
    });
    return {own_row_sum(products), own_row_sum(squares)};
  }

  FREENORM_DEVICE void differentiate(Sums token, float rstd) const {
    const SegmentSums sums{{.products = token.values}, {.squares = token.squares}};
    const GradientSums row = sums.corrected(params_.columns, rstd, params_.post_norm.eps);
    if (kIsBare && kHasPairMath<Element>) {
      differentiate_in_pairs(share_in_quad(-divide_by_count(row.products, params_.columns)),
                             share_in_quad(rstd));
      return;
    }
    const PerRow<InputGradient> formula = share_in_quad(input_gradient(row, params_.columns, rstd));
    with_flag(options().has_post_gain, [&](auto has_gain) {
      for_each_gradient([&](PackedStrip packed, PackedStrip normalized, int box, int group) {
        const Strip gradient = widen<Element>(packed);
        panel_of(stage_->grad_z, box)
            .write(apply(formula, has_gain ? times_gain(gradient, box, group) : gradient,
                         widen<Element>(normalized)),
                   group);
      });
    });
  }

  // grad_z = (gradient + normalized * slope) * rstd. Where one value dominates a row, the two terms
  // cancel, so they meet before anything is rounded.
  FREENORM_DEVICE void differentiate_in_pairs(PerRow<float> slopes, PerRow<float> rstd) const {
    for_each_gradient([&](PackedStrip gradient, PackedStrip normalized, int box, int first_group) {
      gradient.for_each([&](std::uint32_t& pair, int group, int half) {
        const PairFactor slope = PairFactor::of(slopes.half[half]);
        const std::uint32_t y = normalized.pairs[group][half];
        pair = PairFactor::of(rstd.half[half])
                   .times(multiply_add(y, in_both_halves(slope.coarse), pair),
                          multiply_add(y, in_both_halves(slope.rest * rstd.half[half]), 0));
      });
      panel_of(stage_->grad_z, box).write(gradient, first_group);
    });
  }

  FREENORM_DEVICE void normalize(RowScaling own) const {
    with_normalizer(share_in_quad(own), [&](auto normalize) {
      with_flag(options().has_pre_affine, [&](auto has_affine) {
        for_each_box([&](int box) {
          const auto q = panel_of(stage_->q, box).read_all();
#pragma unroll
          for (int group = 0; group < q.kGroups; group += Strip::kGroups) {
            Strip strip = widen<Element>(q.strip(group));
            normalize(strip);
            if constexpr (has_affine) {
              storage_.norms.apply_pre_affine(strip, box * q.kGroups + group);
            }
            panel_of(stage_->n, box).write(strip, group);
          }
        });
      });
    });
  }

  FREENORM_DEVICE void copy(std::byte* from, std::byte* to) const {
    for_each_box([&](int box) { panel_of(to, box).write_all(panel_of(from, box).read_all()); });
  }

  const ShortKeysParams& params_;
  const ShortKeysGradients& grads_;
  BackwardStorage& storage_;
  BackwardExchange exchange_;
  Pipeline stages_;
  int head_;
  int warp_;
  TileStage* stage_ = nullptr;
};

}  // namespace freenorm::detail
