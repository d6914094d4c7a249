// The norms of a warp that takes all the heads of its tokens, one after another.
//
// The warp first reads q to measure it. Each head's part of the
// post-norm's input then waits in the output, as a HeldPart, until all the parts are measured.
#pragma once

#include "attention/portable/params.h"
#include "attention/portable/products.cuh"
#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

// A whole warp calls each member. What is done once for a token goes to the lanes whose own row it
// is.
template <class Element, int kSize>
class TokenNorms {
  using Layout = Passes<kSize>;
  static constexpr int kPasses = kWarpRows / Layout::kRows;
  // The post-norm loads one batch of rows while it works on another.
  static constexpr int kBatchPasses = std::min(kPasses, 4);
  static constexpr int kHeadBatches = kPasses / kBatchPasses;

  struct Batch {
    Chunk<Float16> held[kBatchPasses];
    Chunk<Element> residuals[kBatchPasses];
  };

 public:
  // `tokens` are the warp's rows in the first head. `squares` has room for each row of each head.
  FREENORM_DEVICE TokenNorms(const PortableParams& params, const PortableNorms& norms,
                             const RowRun& tokens, float* squares)
      : params_(params), norms_(norms), tokens_(tokens), squares_(squares) {}

  // The heads pass through `rows`. A token with a large mean is measured again around that mean.
  FREENORM_DEVICE void measure_queries(SharedRows<kSize> rows) {
    const bool subtracts_mean = params_.options.subtracts_mean;
    for_each_head([&](const RowRun& run) { prefetch_rows<kSize, kWarpRows>(q(), run); });
    Sums sums;
    for_each_head([&](const RowRun& run) {
      rows.template fetch<kWarpRows>(q(), run);
      sums = merge(sums, row_sums<Element, kSize>(
                             [&](int group) { return rows.read_packed(group); }, subtracts_mean));
    });
    const float pivot = subtracts_mean ? pivot_for(sums, columns()) : 0;
    if (pivot != 0) {
      sums = sums_around(pivot);
    }
    const Moments moments = moments_around(pivot, columns(), sums.values, sums.squares);
    scaling_ = {moments.mean, rstd(moments, norms_.pre_norm.eps)};
    record(norms_.statistics.pre_mean, scaling_.mean);
    record(norms_.statistics.pre_rstd, scaling_.rstd);
  }

  // Turns one head of q into n. The columns that pad the head stay zero.
  FREENORM_DEVICE void apply_pre_norm(SharedRows<kSize> rows, int head) const {
    WideChunk gains;
    WideChunk biases;
    read_parameter(norms_.pre_norm.weight, head, norms_.pre_norm.gain_offset, gains);
    read_parameter(norms_.pre_norm.bias, head, 0, biases);
    unrolled<kPasses>([&](int pass) {
      const float mean = of_row(scaling_.mean, pass);
      const float row_rstd = of_row(scaling_.rstd, pass);
      WideChunk values;
      Chunk<Element>{rows.chunk(pass)}.unpack_to(values);
      for_each_element(
          [&](int i) { values[i] = fmaf((values[i] - mean) * row_rstd, gains[i], biases[i]); });
      rows.chunk(pass) = Chunk<Element>::rounding(values).bits;
    });
    __syncwarp();  // Guards the products' reads.
  }

  // Measures one head of the post-norm's input, and scales it to fit fp16.
  FREENORM_DEVICE void prepare_to_hold(Accumulator<kSize>& rows, int head) const {
    const HeldPart part{.squares = own_sums(rows, false).squares};
    if (quad_lane() < kHalves) {
      squares_of(head) = part.squares;
    }
    scale_rows(rows, power_of_two(part.exponent()));
  }

  // The other CTAs' traffic has pushed much of what `finish` reads out of L2.
  FREENORM_DEVICE void prefetch_for_finish(int last_head) const {
    for_each_head([&](const RowRun& run) {
      if (run.head != last_head) {
        prefetch_rows<kSize, kWarpRows>(params_.results[0].view, run);
        if (params_.options.outer_residual) {
          prefetch_rows<kSize, kWarpRows>(q(), run);
        }
      }
    });
  }

  // Applies the post-norm and the outer residual.
  FREENORM_DEVICE void finish() const {
    __syncwarp();  // Guards reading the squares, and what waits in the output.
    Moments token{.count = columns()};
    for_each_head([&](const RowRun& run) { token.m2 += squares_of(run.head); });
    const float post_rstd = rstd(token, norms_.post_norm.eps);
    record(norms_.statistics.post_rstd, post_rstd);
    const int batches = params_.heads_per_cta * kHeadBatches;
    Batch next = load_batch(0);
#pragma unroll 1
    for (int index = 0; index < batches; ++index) {
      const Batch batch = next;
      if (index + 1 < batches) {
        next = load_batch(index + 1);
      }
      finish_batch(batch, index, post_rstd);
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE const ConstHeads& q() const { return params_.own.first; }
  [[nodiscard]] FREENORM_DEVICE bool has_column() const { return Layout::column() < q().head_size; }
  [[nodiscard]] FREENORM_DEVICE float columns() const {
    return static_cast<float>(params_.heads_per_cta * static_cast<int>(q().head_size));
  }

  [[nodiscard]] FREENORM_DEVICE float& squares_of(int head) const {
    return squares_[head * kWarpRows + own_row()];
  }

  // Gets a token's value from its lane, for the lanes that have its chunks.
  static FREENORM_DEVICE float of_row(float own, int pass) {
    constexpr int kHalfRows = kWarpRows / kHalves;
    const int row = Layout::row(pass);
    return __shfl_sync(kWholeWarp, own, row % kHalfRows * kQuadSize + row / kHalfRows);
  }

  template <class Function>
  FREENORM_DEVICE void for_each_head(Function function) const {
#pragma unroll 1
    for (RowRun run = tokens_; run.head < params_.heads_per_cta; ++run.head) {
      function(run);
    }
  }

  FREENORM_DEVICE void record(float* statistic, float own) const {
    if (statistic != nullptr && quad_lane() < kHalves && tokens_.has(own_row())) {
      statistic[tokens_.token(own_row())] = own;
    }
  }

  // Reads the lane's columns of a parameter, which need not be aligned, and adds `offset`. An
  // absent parameter is zero, and so is the result past the head.
  FREENORM_DEVICE void read_parameter(const ConstVector& vector, int head, float offset,
                                      WideChunk& values) const {
    for_each_element([&](int i) { values[i] = has_column() ? offset : 0; });
    if (vector.size > 0 && has_column()) {
      with_element(vector.dtype, [&]<class Stored>(Stored) {
        const Stored* first =
            static_cast<const Stored*>(vector.data) + head * q().head_size + Layout::column();
        for_each_element([&](int i) { values[i] += static_cast<float>(first[i]); });
      });
    }
  }

  // The sums of `value - pivot`, for the lane's own row, by that lane alone.
  [[nodiscard]] FREENORM_DEVICE Sums sums_around(float pivot) const {
    Sums sums;
    for_each_head([&](const RowRun& run) {
      const auto* row = reinterpret_cast<const uint4*>(run.in<const Element>(q(), own_row()));
      Sums part;
#pragma unroll 1
      for (int chunk = 0; chunk < q().head_size / kChunkElements; ++chunk) {
        WideChunk values;
        Chunk<Element>{row[chunk]}.unpack_to(values);
        for_each_element([&](int i) { part.add(values[i] - pivot); });
      }
      sums = merge(sums, part);
    });
    return sums;
  }

  [[nodiscard]] FREENORM_DEVICE RowRun batch_run(int index) const {
    return RowRun{tokens_.span, index / kHeadBatches, tokens_.position}.from(
        index % kHeadBatches * kBatchPasses * Layout::kRows);
  }

  [[nodiscard]] FREENORM_DEVICE Batch load_batch(int index) const {
    const auto held = chunks_of<kSize>(params_.results[0].view, batch_run(index));
    const auto residuals = chunks_of<kSize>(q(), batch_run(index));
    Batch batch;
    unrolled<kBatchPasses>([&](int pass) {
      batch.held[pass].bits = held.read(pass);
      batch.residuals[pass].bits = params_.options.outer_residual ? residuals.read(pass) : uint4{};
    });
    return batch;
  }

  FREENORM_DEVICE void finish_batch(const Batch& batch, int index, float post_rstd) const {
    const RowRun run = batch_run(index);
    const auto output = chunks_of<kSize>(params_.results[0].view, run);
    const auto normalized = chunks_of<kSize>(norms_.normalized, run);
    const float own_factor =
        post_rstd * power_of_two(-HeldPart{.squares = squares_of(run.head)}.exponent());
    WideChunk gains;
    read_parameter(norms_.post_norm.weight, run.head, norms_.post_norm.gain_offset, gains);
    unrolled<kBatchPasses>([&](int pass) {
      const float factor = of_row(own_factor, index % kHeadBatches * kBatchPasses + pass);
      WideChunk values;
      WideChunk addends;
      batch.held[pass].unpack_to(values);
      batch.residuals[pass].unpack_to(addends);
      for_each_element([&](int i) { values[i] *= factor; });
      if (norms_.normalized.data != nullptr) {
        normalized.write(pass, Chunk<Element>::rounding(values).bits);
      }
      for_each_element([&](int i) { values[i] = fmaf(values[i], gains[i], addends[i]); });
      output.write(pass, Chunk<Element>::rounding(values).bits);
    });
  }

  const PortableParams& params_;
  const PortableNorms& norms_;
  RowRun tokens_;
  float* squares_;
  RowScaling scaling_ = {};  // The pre-norm's, for the lane's own row.
};

}  // namespace freenorm::detail
