// What the portable kernels share: a CTA's own rows, the other side going by, and the masks.
#pragma once

#include "attention/masks/score_dropout.cuh"
#include "attention/padding.cuh"
#include "attention/portable/params.h"
#include "attention/portable/products.cuh"
#include "attention/portable/step_mask.cuh"
#include "attention/store_part.cuh"
#include "device/built_dtypes.h"
#include "device/kernel_limits.h"
#include "device/launch.cuh"

namespace freenorm::detail {

// The rows that a CTA owns.
struct CtaRows {
  int sequence;
  int head;  // Counts the CTAs that have the same tokens.
  Span span;
  int position;
};

// All of a CTA's threads construct it, and call `for_each_step`. A whole warp calls the rest.
//
// Only its warp touches a sheet of the CTA's own rows. The stages are loaded by all and read by
// all.
template <class Element, PortablePass kPass, int kSize>
class Sweep {
  static constexpr PortableShape kShape{kPass, kSize};
  static constexpr bool kOwnsKeys = kPass == PortablePass::kKeyGradients;
  static constexpr int kRows = kShape.rows();
  static constexpr int kOwnBytes = kShape.own_bytes();
  static constexpr int kStageBytes = kShape.stage_bytes();
  static_assert(kShape.shared_bytes(kMostHeadsPerCta) <= kLeastSharedBytes);

 public:
  static constexpr int kCtasPerSm = kShape.ctas_per_sm();
  static constexpr int kSheets = kShape.warp_sheets();
  static constexpr int kOwnRows = kSheets * kWarpRows;
  static constexpr int kStep = kShape.step();
  using Rows = SharedRows<kSize>;
  using Dropped = ScoreDropout<kStep, kOwnsKeys ? RowsAre::kKeys : RowsAre::kQueries, true>;

  // A step's rows in shared memory. Softmax's terms come only with queries.
  struct Stage {
    Rows first;
    Rows second;
    float* lse;
    float* dots;
  };

  // Zeroes the CTA's share of the padding, and calls `work(sweep)` unless the CTA has no rows.
  template <class Work>
  static FREENORM_DEVICE void run(const PortableParams& params, Work work) {
    const PaddingShare share{0, 1,
                             static_cast<int>(blockIdx.x % kPaddingCtas * blockDim.x + threadIdx.x),
                             static_cast<int>(min(gridDim.x, kPaddingCtas) * blockDim.x)};
    if (blockIdx.x < kPaddingCtas && blockIdx.y == 0) {
      zero_padding<kSize>(params.padded[0], params.own.sequences, share);
      zero_padding<kSize>(params.padded[1], params.own.sequences, share);
    }
    constexpr int kParts = kShape.ctas_per_work_tile();
    const int slot = blockIdx.x / kParts;
    const WorkTileInfo info =
        slot < params.work_tiles.size() ? params.work_tiles.at(slot) : WorkTileInfo{};
    // Under a causal mask, the last queries and the first keys have the most work, so they go
    // first.
    const int work_tile = kOwnsKeys ? info.span.work_tiles() - 1 - info.rank : info.rank;
    const int position = first_position(work_tile, kWorkTileRows) + blockIdx.x % kParts * kRows;
    if (info.is_valid() && position + kRows > -info.span.length) {
      Sweep sweep(params,
                  as_uniform_struct(CtaRows{info.sequence, info.head, info.span, position}));
      work(sweep);
    }
  }

  // The heads of q that the CTA works on.
  [[nodiscard]] FREENORM_DEVICE Range heads() const {
    return {cta_.head * params_.heads_per_cta, (cta_.head + 1) * params_.heads_per_cta};
  }

  // The warp's rows in a head of its own side. By default, that is the CTA's only one.
  [[nodiscard]] FREENORM_DEVICE RowRun own_run(int head) const {
    return {cta_.span, head, opaque(first_row())};
  }
  [[nodiscard]] FREENORM_DEVICE RowRun own_run() const { return own_run(cta_.head); }

  [[nodiscard]] FREENORM_DEVICE Rows own_rows(int operand) const {
    return Rows(shared_memory()).from(operand * kRows + warp_ * kOwnRows);
  }

  // The warp's share of the floats that follow the stages, if each row has `count`.
  [[nodiscard]] FREENORM_DEVICE float* own_floats(int count) const {
    return floats() + warp_ * kOwnRows * count;
  }

  // Loads the warp's rows, and waits for them. Those of any next head start on their way to L2.
  FREENORM_DEVICE void load_own_rows(const RowRun& run) const {
    if constexpr (kShape.own_operands() == 2) {
      own_rows(1).template load<kOwnRows>(params_.own.second, run);
    }
    own_rows(0).template fetch<kOwnRows>(params_.own.first, run);
    if (!kOwnsKeys && run.head + 1 < heads().end) {
      prefetch_rows<kSize, kOwnRows>(params_.own.first, own_run(run.head + 1));
      if constexpr (kShape.own_operands() == 2) {
        prefetch_rows<kSize, kOwnRows>(params_.own.second, own_run(run.head + 1));
      }
    }
  }

  // Takes the steps up to the end of `last_head`, and calls `use(step, stage)` for those of them
  // that the window does not hide from the warp. Meanwhile the next step is loaded.
  template <class Use>
  FREENORM_DEVICE void for_each_step(int last_head, Use use) {
#pragma unroll 1
    while (walk_.step().head <= last_head) {
      const Step step = walk_.step();
      cp_async_wait<0>();
      __syncthreads();  // Guards reading this stage, and overwriting the other.
      const Stage current = stage();
      stage_ ^= 1;
      walk_.advance();
      load_step();
      const Range rows = existing(first_row(), kOwnRows);
      if (rows.size() > 0 && params_.window.meets(rows, {step.position, step.position + kStep})) {
        use(step, current);
      }
    }
  }

  // Sets the elements of a sheet's tiles to `fill` where the row does not see the column.
  template <class... Tiles>
  FREENORM_DEVICE void mask(const Step& step, int sheet, float fill, Tiles&... tiles) const {
    mask_step<kStep>(mask_side(), params_.window, first_row() + sheet * kWarpRows, other_.length,
                     step, fill, tiles...);
  }

  [[nodiscard]] FREENORM_DEVICE Dropped dropped(const Step& step, int sheet) const {
    const int first = first_row() + sheet * kWarpRows;
    return {params_.dropout, kOwnsKeys
                                 ? ScorePlace{step.head, other_.token, step.position, first}
                                 : ScorePlace{step.head, cta_.span.token, first, step.position}};
  }

  // Stores a sheet of a result. That may overwrite the sheet's own rows of the first operand.
  FREENORM_DEVICE void store(Accumulator<kSize>& total, const PortableResult& result,
                             const RowRun& run, int sheet) const {
    const RowRun rows = run.from(sheet * kWarpRows);
    if (result.parts.exist()) {
      store_part(result.parts, blockIdx.y, rows, total);
      return;
    }
    const Rows shared = own_rows(0).from(sheet * kWarpRows);
    shared.template write<Element>(total);
    shared.store(result.view, rows);
  }

 private:
  static constexpr unsigned kPaddingCtas = 1024;
  static constexpr int kTileColumns = kOwnsKeys ? kTileRows : kKvBlockKeys;

  FREENORM_DEVICE Sweep(const PortableParams& params, const CtaRows& cta)
      : params_(params),
        cta_(cta),
        warp_(uniform_warp_index()),
        other_(as_uniform_struct(Span::of(params.other.sequences, cta.sequence))),
        walk_(mask_side(),
              {params.window, cta.sequence, existing(cta.position, kRows), other_.length, heads()},
              {static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)}) {
    load_step();
  }

  static FREENORM_DEVICE std::byte* shared_memory() {
    extern __shared__ __align__(128) std::byte portable_shared_memory[];
    return portable_shared_memory;
  }

  static FREENORM_DEVICE float* floats() {
    return reinterpret_cast<float*>(shared_memory() + kOwnBytes + kPortableStages * kStageBytes);
  }

  [[nodiscard]] FREENORM_DEVICE const MaskSide<kTileColumns>& mask_side() const {
    if constexpr (kOwnsKeys) {
      return params_.mask.by_key;
    } else {
      return params_.mask.by_query;
    }
  }

  [[nodiscard]] FREENORM_DEVICE int first_row() const { return cta_.position + warp_ * kOwnRows; }

  [[nodiscard]] FREENORM_DEVICE Range existing(int position, int rows) const {
    return {max(position, -cta_.span.length), position + rows};
  }

  [[nodiscard]] FREENORM_DEVICE Stage stage() const {
    const Rows rows(shared_memory() + kOwnBytes + stage_ * kStageBytes);
    float* terms = floats() + stage_ * 2 * kStep;
    return {rows, rows.from(kStep), terms, terms + kStep};
  }

  // Each warp loads an equal share of the rows of both operands.
  FREENORM_DEVICE void load_step() const {
    const Step step = walk_.step();
    if (step.head == Step::kNoHead) {
      return;
    }
    constexpr int kShare = 2 * kStep / kPortableWarps;
    const int head = kOwnsKeys ? step.head : step.head / params_.q_heads_per_kv_head;
    const RowRun run{other_, head, step.position};
    const int first = warp_ * kShare;
    stage().first.from(first).template load<kShare>(
        first < kStep ? params_.other.first : params_.other.second, run.from(first % kStep));
    if (kOwnsKeys && params_.softmax && threadIdx.x < 2 * kStep) {
      const float* terms =
          threadIdx.x < kStep || params_.dots == nullptr ? params_.lse : params_.dots;
      const int row = threadIdx.x % kStep;
      cp_async_prefix(stage().lse[threadIdx.x], terms + (head * params_.tokens + run.token(row)),
                      run.has(row) ? sizeof(float) : 0);
    }
    cp_async_commit();
  }

  const PortableParams& params_;
  CtaRows cta_;
  int warp_;
  Span other_;
  StepWalk<kStep, kTileColumns> walk_;  // Its step is on the way to the stage below.
  int stage_ = 0;
};

// Launches `kernel.operator()<Element, kSize>()` for the call's dtype and head size.
template <PortablePass kPass, class Kernel, class... More>
cudaError_t launch_sweep(Kernel kernel, dim3 ctas, cudaStream_t stream,
                         const PortableParams& params, const More&... more) {
  const PortableShape shape = PortableShape::of(kPass, params.own.first.head_size);
  const auto function = find_instance<kBuiltDTypes>(params.own.first.dtype, [&]<DType kDType>() {
    return find_instance<kPortableHeadSizes>(shape.size, [&]<int kSize>() {
      return kernel.template operator()<ElementOf<kDType>, kSize>();
    });
  });
  const Grid grid{ctas, kPortableThreads, shape.shared_bytes(params.heads_per_cta)};
  const cudaError_t error =
      raise_limits(reinterpret_cast<const void*>(function), {.shared_bytes = kLeastSharedBytes});
  return error != cudaSuccess ? error : launch_plain(function, grid, stream, params, more...);
}

}  // namespace freenorm::detail
