// The norm's backward pass over the accumulator layout.
#pragma once

#include "norm/fragment_norm.cuh"
#include "norm/strip_gradient.cuh"

namespace freenorm::detail {

// A finished tile of the gradient g, packed into half the registers until the sums over its whole
// rows are known. Each value is held as `(g - pivot) / unit`, so that neither a large mean nor
// fp16's range costs anything.
template <int kColumns, class Element>
class HeldGradient {
 public:
  // Takes over the first `columns` of `tile`: a multiple of 8. The values past them must be zero.
  // `visit_normalized(use)` calls `use(strip, first_group)` for each strip of the normalized rows.
  template <class VisitNormalized>
  FREENORM_DEVICE void hold(Accumulator<kColumns>& tile, int columns, bool subtracts_mean,
                            VisitNormalized visit_normalized) {
    pivot_ = 0;
    bool has_pivots = false;
    if (subtracts_mean) {
      const PerRow<float> suspect = suspect_rows(tile, columns);
      has_pivots = __any_sync(kWholeWarp, suspect.half[0] + suspect.half[1] != 0);
      if (__builtin_expect(has_pivots, 0)) {
        center(tile, columns, own_row_sum(suspect) != 0);
      }
    }
    if constexpr (std::is_same_v<Element, Float16>) {
      fit_into_fp16(tile);
    }
    values_ = pack<Element>(tile);
    if constexpr (std::is_same_v<Element, Float16>) {
      // This permutation changes no bit. Without it, ptxas keeps one copy of the values for
      // mma.sync and another to unpack.
      values_.for_each([](std::uint32_t& bits, int, int) {
        asm volatile("prmt.b32 %0, %0, %0, 0x3210;" : "+r"(bits));
      });
    }
    if (!subtracts_mean) {
      measure<Terms::kProducts>(tile, columns, visit_normalized);
    } else if (__builtin_expect(!has_pivots, 1)) {
      measure<Terms::kValues>(tile, columns, visit_normalized);
    } else {
      measure<Terms::kPivots>(tile, columns, visit_normalized);
    }
  }

  // `sums` and `normalized_sums` cover the lane's own row, within this tile. normalized_sums needs
  // `spent` to be as `hold` left it.
  [[nodiscard]] FREENORM_DEVICE GradientSums& sums() { return sums_; }
  static FREENORM_DEVICE Sums normalized_sums(const Accumulator<kColumns>& spent,
                                              bool subtracts_mean) {
    return row_sums<Element, kColumns>([&](int group) { return lent(spent, group); },
                                       subtracts_mean);
  }

  // Takes the sums over the whole of the lane's own row, which has `count` columns, and its rstd.
  FREENORM_DEVICE void complete(GradientSums row, float count, float rstd) {
    formula_ = share_in_quad(detail::input_gradient(row, count, rstd, pivot_, unit_));
  }

  // The strip of the input's gradient that starts at `first_group`, a constant.
  [[nodiscard]] FREENORM_DEVICE Strip input_gradient(PackedStrip normalized,
                                                     int first_group) const {
    return apply(formula_, unpack<Element>(values_.strip(first_group)),
                 unpack<Element>(normalized));
  }

  // An alternative to input_gradient: turns half of the held tile into the input's gradient at
  // once. `spent` must be as `hold` left it.
  template <int kPart>
  FREENORM_DEVICE void finish(Accumulator<kColumns>& spent) {
    constexpr int kGroups = kColumns / kGroupColumns / 2;
#pragma unroll
    for (int group = kPart * kGroups; group < (kPart + 1) * kGroups; group += Strip::kGroups) {
      Strip strip = input_gradient(lent(spent, group), group);
      spent.set_strip(group, strip);
      values_.set_strip(group, pack<Element>(strip));
    }
  }

  [[nodiscard]] FREENORM_DEVICE PackedStrip finished(int first_group) const {
    return values_.strip(first_group);
  }

 private:
  // What the sums are made of. Each value includes the ones before it.
  enum class Terms : std::uint8_t { kProducts, kValues, kPivots };

  // Returns 1 for each row whose mean may be far larger than its spread, to judge by the lane's
  // first values. A false alarm costs only time.
  static FREENORM_DEVICE PerRow<float> suspect_rows(Accumulator<kColumns>& tile, int columns) {
    constexpr int kSampledGroups = 4;
    Sums sample[kHalves];
    tile.for_each([&](float2 pair, int group, int half) {
      if (group < kSampledGroups) {
        sample[half].add(pair.x);
        sample[half].add(pair.y);
      }
    });
    const auto suspect = [&](int half) {
      const bool is_short = columns < kSampledGroups * kGroupColumns;
      return is_short | has_large_mean(sample[half], 2 * kSampledGroups) ? 1.0F : 0.0F;
    };
    return {suspect(0), suspect(1)};
  }

  // Subtracts its mean from each suspect row. Any other row gets a pivot of zero, and so the same
  // bits whatever its neighbours are.
  FREENORM_DEVICE void center(Accumulator<kColumns>& tile, int columns, bool is_suspect) {
    const float sum =
        own_row_sum(lane_sums(tile, [](float total, float value) { return total + value; }));
    pivot_ = is_suspect ? divide_by_count(sum, static_cast<float>(columns)) : 0;
    subtract_pivots(tile, columns, pivot_);
  }

  // No value exceeds the sum of their magnitudes, so scaling by that sum puts all values below
  // 2^15. It rounds nothing.
  FREENORM_DEVICE void fit_into_fp16(Accumulator<kColumns>& tile) {
    constexpr int kLeastExponent = -100;
    const float magnitude =
        own_row_sum(lane_sums(tile, [](float sum, float value) { return sum + fabsf(value); }));
    const int exponent = max(exponent_above(magnitude) - 15, kLeastExponent);
    unit_ = power_of_two(exponent);
    scale_rows(tile, power_of_two(-exponent));
  }

  // The next wgmma ignores the accumulator's values, but ptxas still reserves its registers for
  // them. Writing the normalized strips into the accumulator lets ptxas use those registers, and so
  // load the strips all at once and not one by one. `lent` reads them back.
  static FREENORM_DEVICE void lend_registers(Accumulator<kColumns>& spent, PackedStrip strip,
                                             int first_group) {
#pragma unroll
    for (int group = 0; group < Strip::kGroups; ++group) {
      spent.pairs[first_group][group] = {__uint_as_float(strip.pairs[group][0]),
                                         __uint_as_float(strip.pairs[group][1])};
    }
  }

  static FREENORM_DEVICE PackedStrip lent(const Accumulator<kColumns>& spent, int first_group) {
    PackedStrip strip;
    strip.for_each([&](std::uint32_t& bits, int group, int half) {
      const float2 pair = spent.pairs[first_group][group];
      bits = __float_as_uint(half == 0 ? pair.x : pair.y);
    });
    return strip;
  }

  template <Terms kTerms, class VisitNormalized>
  FREENORM_DEVICE void measure(Accumulator<kColumns>& spent, int columns,
                               VisitNormalized visit_normalized) {
    RowDots<Element> products;
    RowSums<Element> values;
    RowSums<Element> normalized;
    visit_normalized([&](PackedStrip strip, int group) {
      lend_registers(spent, strip, group);
      products.add(values_.strip(group), strip);
      if constexpr (kTerms >= Terms::kValues) {
        values.add(values_.strip(group));
      }
      if constexpr (kTerms == Terms::kPivots) {
        normalized.add(strip);
      }
    });
    sums_ = {values.totals().own() * unit_, products.totals().own() * unit_};
    if (kTerms == Terms::kPivots && pivot_ != 0) {
      sums_ = {fmaf(pivot_, static_cast<float>(columns), sums_.values),
               fmaf(pivot_, normalized.totals().own(), sums_.products)};
    }
  }

  PackedFragment<kColumns> values_;
  // pivot_, unit_ and sums_ belong to the lane's own row.
  float pivot_;
  float unit_ = 1;
  GradientSums sums_;
  PerRow<InputGradient> formula_;
};

}  // namespace freenorm::detail
