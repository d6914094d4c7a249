// Decides how far to split the other side, and whether a CTA takes all heads.
#include "host/attention/planning/portable_planner.h"

#include "host/attention/planning/planner.h"
#include "host/attention/planning/split_planner.h"
#include "host/attention/planning/work_estimates.h"
#include "host/runtime/errors.h"

namespace freenorm::detail {
namespace {

constexpr int kFewestRowsPerSplit = 512;

// A CTA with few keys takes several heads, so that it finds its place only once for them.
constexpr int kEnoughKeysPerCta = 512;
constexpr int kFewestWavesToJoinHeads = 8;

// What else a CTA spends on a head, as a number of keys that take as long.
constexpr double kStartKeys = 128;
constexpr double kFusedNormsKeys = 128;
constexpr double kNormsApartKeys = 512;
constexpr double kOneSheetSlowness = 1.25;

double resident_ctas(const DeviceFacts& device) { return 2.0 * device.sm_count; }

// Without splits.
std::int64_t busy_ctas(const PortableGrid& grid) {
  return busy_tiles(grid.work_tiles, grid.shape.rows());
}

}  // namespace

PortableGrid portable_grid(PortablePass pass, const AttentionInputs& inputs,
                           const DeviceFacts& device) {
  const bool owns_keys = pass == PortablePass::kKeyGradients;
  PortableGrid grid{
      .shape = PortableShape::of(pass, inputs.q.head_size),
      .work_tiles = owns_keys ? backward_work_tiles(inputs) : forward_work_tiles(inputs),
      .heads_per_cta = owns_keys ? static_cast<int>(inputs.q.heads / inputs.k.heads) : 1,
      .is_on_hopper = device.is_hopper()};
  if (grid.work_tiles.capacity() * grid.shape.ctas_per_work_tile() > kMaxExtent) {
    fail(StatusCode::kUnsupported, "there are ", grid.work_tiles.sequences.count,
         " sequences; counted twice for each head, the portable kernels take at most ", kMaxExtent);
  }
  const double rows = grid.heads_per_cta *
                      rows_seen(owns_keys ? queries_of(inputs) : keys_of(inputs), inputs.window);
  const auto busy = static_cast<double>(busy_ctas(grid));
  const double splits =
      busy > 0 ? std::min(resident_ctas(device) / busy, rows / kFewestRowsPerSplit) : 1;
  grid.splits = std::max(static_cast<int>(splits), 1);
  while (!owns_keys && grid.work_tiles.heads % 2 == 0 &&
         2 * grid.heads_per_cta * std::max(rows, kStartKeys) <= kEnoughKeysPerCta &&
         busy / (2 * grid.heads_per_cta) >= kFewestWavesToJoinHeads * resident_ctas(device)) {
    grid.heads_per_cta *= 2;
    grid.work_tiles.heads /= 2;
  }
  return grid;
}

bool suits_decoding(const AttentionInputs& inputs) {
  const ConstHeads& q = inputs.q;
  return !inputs.q_offsets && q.tokens <= kMostDecodeQueries && q.head_size <= kLargeHead &&
         inputs.dropout.rate == 0;
}

PortableGrid decode_grid(const AttentionInputs& inputs, const DeviceFacts& device) {
  return {.shape = PortableShape::of(PortablePass::kDecode, inputs.q.head_size),
          .work_tiles = forward_work_tiles(inputs),
          .splits = decode_splits(inputs, device),
          .is_on_hopper = device.is_hopper()};
}

std::optional<PortableGrid> grid_with_norms(const AttentionInputs& inputs,
                                            const DeviceFacts& device) {
  const PortableGrid apart = portable_grid(PortablePass::kForward, inputs, device);
  const int heads = static_cast<int>(inputs.q.heads);
  const PortableGrid fused{PortableShape::of(PortablePass::kBlock, inputs.q.head_size),
                           {apart.work_tiles.sequences, 1},
                           heads};
  // On average, the last wave leaves the GPU half idle.
  const auto time = [&](const PortableGrid& grid, double keys) {
    const int resident = grid.shape.ctas_per_sm() * device.sm_count;
    const double waves =
        std::max(static_cast<double>(busy_ctas(grid)) * grid.splits / resident + 0.5, 1.0);
    return waves * grid.shape.ctas_per_sm() * grid.shape.rows() * grid.heads_per_cta * keys;
  };
  const double keys = rows_seen(keys_of(inputs), inputs.window);
  const double slowness = fused.shape.rows() < apart.shape.rows() ? kOneSheetSlowness : 1;
  const double fused_time = time(fused, slowness * keys + kStartKeys + kFusedNormsKeys);
  const double time_apart = time(apart, keys / apart.splits + kStartKeys + kNormsApartKeys);
  return heads <= kMostHeadsPerCta && fused_time <= time_apart ? std::optional(fused)
                                                               : std::nullopt;
}

}  // namespace freenorm::detail
