// The attention of up to 16 queries, as in decoding, which is bound by reading K and V.
//
// A CTA has one head of a sequence, or one split of that. Its warps all hold the same queries, and
// each takes a quarter of every step's keys through stages of its own, so no warp waits for another
// until they merge their results. The code is short, since much of a small call's time goes to
// fetching it.
#include "attention/activate.cuh"
#include "attention/part_sum.cuh"
#include "attention/portable/params.h"
#include "attention/portable/products.cuh"
#include "attention/portable/step_mask.cuh"
#include "attention/softmax.cuh"
#include "device/built_dtypes.h"
#include "device/dependent_launch.cuh"
#include "device/kernel_limits.h"
#include "device/launch.cuh"

namespace freenorm::detail {
namespace {

constexpr int kStages = 3;
constexpr int kStageBytes = 8192;                 // A warp's keys of one step, in K and in V.
constexpr int kFirstQuery = -kMostDecodeQueries;  // A position.
static_assert(kMostDecodeQueries == kWarpRows);

// A warp's shared memory holds its stages, and in the end its result.
template <int kSize>
union alignas(128) WarpStorage {
  std::byte stages[kStages][kStageBytes];
  struct {
    float rows[kWarpRows][kSize + kGroupColumns];  // The padding spreads the rows over the banks.
    SoftmaxTotal totals[kWarpRows];
  } part;
};
static_assert(kPortableWarps * sizeof(WarpStorage<kLargeHead>) <= kLeastSharedBytes);

template <class Element, int kSize>
class DecodingWarp {
  using Rows = SharedRows<kSize>;
  static constexpr int kWarpKeys = kStageBytes / (2 * kSize * kOperandBytes);
  using Walk = StepWalk<kPortableWarps * kWarpKeys, kKvBlockKeys>;

 public:
  FREENORM_DEVICE DecodingWarp(const PortableParams& params, const RowRun& queries,
                               WarpStorage<kSize>& storage, int warp)
      : params_(params),
        queries_(queries),
        keys_(as_uniform_struct(Span::of(params.other.sequences, queries.span.entry))),
        storage_(storage),
        first_key_(warp * kWarpKeys),
        ahead_(params.mask.by_query,
               {params.window,
                queries.span.entry,
                {-queries.span.length, 0},
                keys_.length,
                {queries.head, queries.head + 1}},
               {static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)}) {}

  FREENORM_DEVICE void run() {
    Walk walk = ahead_;
    // The queries pass through the last stage, on their way to the registers.
    stage(kStages - 1).template load<kWarpRows>(params_.own.first, queries_);
    cp_async_commit();
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) {
      load_step(index);
    }
    wait_for_oldest();
    const PackedFragment<kSize> q = read_strips<kSize>(stage(kStages - 1));
#pragma unroll 1
    for (int index = 0; walk.step().head != Step::kNoHead; walk.advance()) {
      __syncwarp();  // Guards overwriting the stage that was read last.
      load_step((index + kStages - 1) % kStages);
      wait_for_oldest();
      attend(q, own_part_of(walk.step()), stage(index));
      index = (index + 1) % kStages;
    }
    leave_part();
  }

 private:
  [[nodiscard]] FREENORM_DEVICE Rows stage(int index) const { return Rows(storage_.stages[index]); }

  [[nodiscard]] FREENORM_DEVICE Step own_part_of(Step step) const {
    return {step.head, step.position + first_key_, step.bit_set};
  }

  FREENORM_DEVICE void load_step(int index) {
    if (ahead_.step().head != Step::kNoHead) {
      const RowRun run{keys_, queries_.head / params_.q_heads_per_kv_head,
                       own_part_of(ahead_.step()).position};
      stage(index).template load<kWarpKeys>(params_.other.first, run);
      stage(index).from(kWarpKeys).template load<kWarpKeys>(params_.other.second, run);
      ahead_.advance();
    }
    cp_async_commit();
  }

  static FREENORM_DEVICE void wait_for_oldest() {
    cp_async_wait<kStages - 1>();
    __syncwarp();  // Guards reading what the other lanes copied.
  }

  FREENORM_DEVICE void attend(const PackedFragment<kSize>& q, const Step& step, Rows keys) {
    Accumulator<kWarpKeys> sheets[1] = {};
    add_scores<Element>(sheets, q, keys, kSize);
    Accumulator<kWarpKeys>& scores = sheets[0];
    if (params_.softmax) {
      OnlineSoftmax::apply_sign(scores, params_.scale);
    }
    // Each activation is zero at zero.
    mask_step<kWarpKeys>(params_.mask.by_query, params_.window, kFirstQuery, keys_.length, step,
                         params_.softmax ? -INFINITY : 0, scores);
    if (params_.softmax) {
      softmax_.to_probs(scores);
      softmax_.rescale(rows_[0]);
    } else {
      with_score_activation(params_.activation, params_.scale,
                            [&](auto activation) { activate(scores, activation); });
    }
    const PackedFragment<kWarpKeys> probs[] = {pack<Element>(scores)};
    add_weighted<Element>(rows_, probs, keys.from(kWarpKeys), kSize);
  }

  FREENORM_DEVICE void leave_part() {
    const SoftmaxTotal total = params_.softmax ? softmax_.finish(rows_[0], 1) : SoftmaxTotal{};
    __syncwarp();  // Guards overwriting the stages. No copy is under way.
    rows_[0].for_each([&](float2 pair, int group, int half) {
      float* row = storage_.part.rows[fragment_row(half)];
      *reinterpret_cast<float2*>(row + fragment_column(group)) = pair;
    });
    if (quad_lane() < kHalves) {
      storage_.part.totals[own_row()] = total;
    }
  }

  const PortableParams& params_;
  RowRun queries_;
  Span keys_;
  WarpStorage<kSize>& storage_;
  int first_key_;  // Within a step.
  Walk ahead_;     // Its step is the next to be loaded.
  OnlineSoftmax softmax_ = OnlineSoftmax::of_scale(params_.scale);
  Accumulator<kSize> rows_[1] = {};
};

// Merges one chunk of the warps' parts into the result, or into the CTA's own part of that.
template <class Element, int kSize>
FREENORM_DEVICE void merge_warps(const PortableParams& params, const RowRun& queries,
                                 const WarpStorage<kSize>* warps, int row, int column) {
  const float rate = softmax_rate(params.scale);
  PartSum sum = PartSum::of_none();
#pragma unroll 1
  for (int warp = 0; warp < kPortableWarps; ++warp) {
    WideChunk part;
    read_chunk(&warps[warp].part.rows[row][column], part);
    sum.add(part, warps[warp].part.totals[row], rate);
  }
  const SoftmaxTotal total = params.softmax ? sum.finish_softmax() : SoftmaxTotal{};
  const auto& [view, parts] = params.results[0];
  const int token = queries.token(row);
  const bool records = params.softmax && column == 0;
  if (parts.exist()) {
    write_chunk(parts.row(blockIdx.y, token, queries.head) + column, sum.values);
    if (records) {
      parts.total(blockIdx.y, token, queries.head) = total;
    }
  } else {
    write_chunk(queries.in<Element>(view, row) + column, sum.values);
    if (records && params.new_lse != nullptr) {
      params.new_lse[queries.head * params.tokens + token] = total.lse(rate);
    }
  }
}

template <class Element, int kSize>
__global__ __launch_bounds__(kPortableThreads) void decode_attention(
    const __grid_constant__ PortableParams params) {
  extern __shared__ __align__(128) std::byte shared_memory[];
  auto* storage = reinterpret_cast<WarpStorage<kSize>*>(shared_memory);
  const int heads = params.work_tiles.heads;
  const int sequence = blockIdx.x / heads;
  const int length = params.own.sequences.rows;
  const RowRun queries{{sequence, sequence * length, length},
                       static_cast<int>(blockIdx.x) - sequence * heads,
                       kFirstQuery};
  const int warp = uniform_warp_index();
  await_previous_kernel();
  admit_next_kernel();
  DecodingWarp<Element, kSize>(params, queries, storage[warp], warp).run();
  __syncthreads();  // Guards reading the warps' parts.

  using Layout = Passes<kSize>;
  const int column = Layout::column();
#pragma unroll 1
  for (int row = kWarpRows - length + Layout::row(warp); row < kWarpRows;
       row += kPortableWarps * Layout::kRows) {
    if (column < params.own.first.head_size) {
      merge_warps<Element>(params, queries, storage, row, column);
    }
  }
}

}  // namespace

cudaError_t launch_decode_attention(const PortableParams& params, dim3 ctas, cudaStream_t stream) {
  const ConstHeads& q = params.own.first;
  Grid grid{.ctas = ctas, .threads = kPortableThreads, .mode = earliest_mode(params.is_on_hopper)};
  const auto kernel = find_instance<kBuiltDTypes>(q.dtype, [&]<DType kDType>() {
    return find_instance<kHeadSizes>(padded_head_size(q.head_size), [&]<int kSize>() {
      grid.shared_bytes = kPortableWarps * sizeof(WarpStorage<kSize>);
      return &decode_attention<ElementOf<kDType>, kSize>;
    });
  });
  const cudaError_t error =
      raise_limits(reinterpret_cast<const void*>(kernel), {.shared_bytes = kLeastSharedBytes});
  return error != cudaSuccess ? error : launch_plain(kernel, grid, stream, params);
}

}  // namespace freenorm::detail
