// norm_linear for a few rows, where the time goes into reading the weights.
//
// Folding would cost more than the product, so x is normalized instead, as it streams past. Tiles
// are narrow, so that every SM has one. A K-block is then so little work that its latency sets the
// speed, so several warpgroups take turns, each with a producer of its own.
#include "decode/register_norm.cuh"
#include "decode/split_sum.cuh"
#include "decode/tile_output.cuh"
#include "device/built_dtypes.h"
#include "hopper/elect.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"

namespace freenorm::detail {
namespace {

struct Control {
  TileTerms terms;
  PipelineBarriers<DecodeShape::kMaxStages> x_barriers[DecodeShape::kWarpGroups];
  PipelineBarriers<DecodeShape::kMaxStages> weight_barriers[DecodeShape::kWarpGroups];
  RowParts row_parts;
};
static_assert(sizeof(Control) <= DecodeShape::kControlBytes);

template <class Element, int kColumns>
class DecodeCta {
 public:
  FREENORM_DEVICE DecodeCta(const DecodeParams& params, std::byte* shared_memory)
      : params_(params),
        shape_(params.shape),
        control_(*reinterpret_cast<Control*>(shared_memory)),
        operands_(shared_memory + DecodeShape::kControlBytes),
        warp_(uniform_warp_index()),
        rank_(cute::block_rank_in_cluster()),
        slice_{.first_column = shape_.first_k_block(rank_) * kBlockK,
               .k_blocks = shape_.first_k_block(rank_ + 1) - shape_.first_k_block(rank_),
               .warpgroup =
                   is_consumer() ? warp_ / kWarpsPerGroup : warp_ - DecodeShape::kConsumerWarps},
        tile_(params.linears.locate(cute::cluster_id_in_grid().x)) {}

  FREENORM_DEVICE void run() const {
    const bool is_producer = !is_consumer() && slice_.warpgroup < DecodeShape::kWarpGroups;
    if (is_producer) {
      elect_one([&] { prepare(); });
    }
    // Guards the use of the barriers, one of which other CTAs arrive at if x is measured first.
    shape_.measures_first() ? sync_cluster() : __syncthreads();
    if (is_producer) {
      elect_one([&] { warm_weights(); });
    }
    cudaGridDependencySynchronize();

    if (is_consumer()) {
      consume();
    } else {
      is_producer ? elect_one([&] { produce(); }) : output().load_terms();
      sync_cluster();  // Joins the consumers, once they have their partial products.
    }
    sync_cluster();  // No CTA may exit while another still reads its shared memory.
  }

 private:
  [[nodiscard]] FREENORM_DEVICE bool is_consumer() const {
    return warp_ < DecodeShape::kConsumerWarps;
  }

  FREENORM_DEVICE void prepare() const {
    cute::prefetch_tma_descriptor(&params_.x);
    cute::prefetch_tma_descriptor(&params_.weights[tile_.linear]);
    if (params_.is_gated) {
      cute::prefetch_tma_descriptor(&params_.weights[1]);
    }
    control_.x_barriers[slice_.warpgroup].initialize(kWarpsPerGroup, 1, shape_.stages);
    control_.weight_barriers[slice_.warpgroup].initialize(kWarpsPerGroup, 1, shape_.stages);
    if (slice_.warpgroup == 0) {
      control_.row_parts.published.init(kWarpsPerGroup * shape_.splits);
    }
    cutlass::arch::fence_barrier_init();
  }

  // Keeps DRAM busy while the previous kernel finishes; more K-blocks would compete with it. The
  // prefetch is safe whatever that kernel writes, as L2 is coherent.
  FREENORM_DEVICE void warm_weights() const {
    constexpr int kWarmKBlocks = DecodeShape::kWarpGroups * DecodeShape::kMaxColumns / kColumns;
    const int end = min(kWarmKBlocks, slice_.k_blocks);
#pragma unroll 1
    for (int k_block = slice_.warpgroup; k_block < end; k_block += DecodeShape::kWarpGroups) {
      for_each_weight_box(
          k_block, [&](const CUtensorMap& map, TileCoord coord, int) { tma_prefetch(map, coord); });
    }
  }

  // If x is loaded twice, the weights fill their pipeline during its first pass.
  FREENORM_DEVICE void produce() const {
    Pipeline x_stages = x_pipeline();
    Pipeline weight_stages = weight_pipeline();
    const auto load_x = [&](int k_block) {
      const Stage stage = x_stages.producer_acquire(shape_.x_box_bytes());
      tma_load(params_.x, {0, slice_.column_of(k_block)}, stage.data, *stage.full);
    };
    const int early_k_blocks =
        shape_.measures_first() ? shape_.stages * DecodeShape::kWarpGroups : 0;
    if (shape_.measures_first()) {
      slice_.for_each_k_block([&](int k_block) {
        load_x(k_block);
        if (k_block < early_k_blocks) {
          load_weights(k_block, weight_stages);
        }
      });
    }
    slice_.for_each_k_block([&](int k_block) {
      load_x(k_block);
      if (k_block >= early_k_blocks) {
        load_weights(k_block, weight_stages);
      }
    });
    // Any sooner, the next kernel's CTAs would take room on the SMs that this one's still need.
    cudaTriggerProgrammaticLaunchCompletion();
  }

  FREENORM_DEVICE void load_weights(int k_block, Pipeline& stages) const {
    const Stage stage = stages.producer_acquire(shape_.weight_box_bytes());
    for_each_weight_box(k_block, [&](const CUtensorMap& map, TileCoord coord, int offset) {
      tma_load(map, coord, stage.data + offset, *stage.full, kEvictFirst);
    });
  }

  // Calls `function(map, coord, offset in the stage)`.
  template <class Function>
  FREENORM_DEVICE void for_each_weight_box(int k_block, Function function) const {
    const auto box = [&](int linear, int column, int line) {
      const int k = slice_.column_of(k_block);
      function(params_.weights[linear],
               params_.weight_transposed ? TileCoord{k, column} : TileCoord{column, k},
               line * kLineBytes);
    };
    box(tile_.linear, first_column(), 0);
    if (params_.is_gated) {
      box(1, first_column(), params_.linear_columns());
    } else if (kColumns > kBoxColumns && params_.weight_transposed) {
      box(tile_.linear, first_column() + kBoxColumns, kBoxColumns);
    }
  }

  FREENORM_DEVICE void consume() const {
    RegisterNorm<Element> norm(params_, slice_, control_.row_parts,
                               operands_ + shape_.affine_offset(), warp_);
    Pipeline x_stages = x_pipeline();
    const TileOutput<Element> tile_output = output();
    norm.load_affine();
    if (shape_.measures_first()) {
      norm.measure([&](auto function) { x_stages.use(function); });
      norm.merge_slices();
    } else {
      sync_consumers();  // Guards reading the affine.
    }

    Accumulator<kColumns> product = multiply(norm, x_stages);
    const PerRow<float> squares = norm.squares();
    const SplitSum sum(shape_, operands_, warp_);
    sync_consumers();  // Guards overwriting the operands.
    sum.publish(product, squares);
    sync_consumers();  // Guards reading the warpgroups' parts.
    sum.add_within_cta();
    sync_cluster();  // Guards reading the CTAs' parts and the column terms.
    sum.share_out(params_.linear_columns(), rank_, [&](int first_group) {
      tile_output.store(first_group, [&](int group, int terms_group) {
        PartialStrip total = sum.total(group);
        norm.complete(total.product, terms_group, total.squares, control_.terms.sum);
        return total.product;
      });
    });
  }

  FREENORM_DEVICE Accumulator<kColumns> multiply(RegisterNorm<Element>& norm,
                                                 Pipeline& x_stages) const {
    Pipeline weight_stages = weight_pipeline();
    Accumulator<kColumns> products[1]{};
    PackedPanel x{};
    slice_.for_each_k_block([&](int k_block) {
      x_stages.use([&](std::byte* box) { norm.apply(box, k_block, x); });
      weight_stages.use([&](const std::byte* box) {
        wgmma_async<Element>(products, x, BoxDescriptor(box), params_.weight_transposed, true,
                             BackToBack{});
        wgmma_wait(products[0]);
      });
    });
    return products[0];
  }

  [[nodiscard]] FREENORM_DEVICE Pipeline
  pipeline(int offset, int box_bytes, PipelineBarriers<DecodeShape::kMaxStages>* barriers) const {
    return {{operands_ + offset + slice_.warpgroup * shape_.stages * box_bytes, shape_.stages,
             box_bytes},
            barriers[slice_.warpgroup],
            Sharers::only_this_cta()};
  }

  [[nodiscard]] FREENORM_DEVICE Pipeline x_pipeline() const {
    return pipeline(shape_.x_offset(), shape_.x_box_bytes(), control_.x_barriers);
  }
  [[nodiscard]] FREENORM_DEVICE Pipeline weight_pipeline() const {
    return pipeline(0, shape_.weight_box_bytes(), control_.weight_barriers);
  }
  [[nodiscard]] FREENORM_DEVICE int first_column() const {
    return tile_.column_tile * params_.linear_columns();
  }
  [[nodiscard]] FREENORM_DEVICE TileOutput<Element> output() const {
    return {params_, control_.terms, tile_.linear, first_column(), warp_};
  }

  const DecodeParams& params_;
  const DecodeShape& shape_;
  Control& control_;
  std::byte* operands_;
  int warp_;
  int rank_;
  Slice slice_;
  LinearTable::Location tile_;
};

// `kColumns` is the width of the wgmma: shape.columns, rounded up to whole boxes.
template <class Element, int kColumns>
__global__ __launch_bounds__(DecodeShape::kThreads,
                             1) void decode_kernel(const __grid_constant__ DecodeParams params) {
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  DecodeCta<Element, kColumns>(params, shared_memory).run();
}

// The widths of the wgmma that have an instance.
constexpr std::array kWidths{kBoxRows, DecodeShape::kMaxColumns};

}  // namespace

const void* find_decode_kernel(DType dtype, int columns) {
  return find_instance<kBuiltDTypes>(dtype, [&]<DType kDType>() {
    return find_instance<kWidths>(round_up(columns, kBoxRows), [&]<int kColumns>() {
      return reinterpret_cast<const void*>(decode_kernel<ElementOf<kDType>, kColumns>);
    });
  });
}

}  // namespace freenorm::detail
