// The decode kernel's epilogue: the column terms, an activation or a gate, and a residual.
#pragma once

#include "decode/decode_params.h"
#include "decode/slice.cuh"
#include "device/activation.h"
#include "hopper/column_vector.cuh"

namespace freenorm::detail {

// With a gate, each linear has one half of each vector.
struct TileTerms {
  ColumnVector<DecodeShape::kMaxColumns> sum;
  ColumnVector<DecodeShape::kMaxColumns> scale;
  ColumnVector<DecodeShape::kMaxColumns> offset;
};

template <class Element>
class TileOutput {
 public:
  FREENORM_DEVICE TileOutput(const DecodeParams& params, TileTerms& terms, int linear,
                             int first_column, int warp)
      : params_(params),
        terms_(terms),
        output_(params.outputs[linear]),
        preactivation_(params.preactivations[linear]),
        residual_(params.residual),
        linear_(linear),
        first_row_(row_warp_of(warp) * kWarpRows),
        first_column_(first_column) {}

  // Called by the helper warp.
  FREENORM_DEVICE void load_terms() const {
    params_.is_gated ? load_terms<2>(params_.terms) : load_terms<1>(&params_.terms[linear_]);
  }

  // Stores a strip of the output. `product_at(group, group of the terms)` returns the strip of the
  // tile that starts at `group`, summed and normalized.
  template <class ProductAt>
  FREENORM_DEVICE void store(int first_group, ProductAt product_at) const {
    const auto projected = [&](int group, int terms_group, const Matrix& preactivation) {
      Strip strip = product_at(group, terms_group);
      terms_.scale.scale(strip, terms_group);
      terms_.offset.add_to(strip, terms_group);
      if (preactivation.data != nullptr) {
        write(strip, first_group, preactivation);
      }
      return strip;
    };
    const Strip residual = read_residual(first_group);  // It loads while the product is summed.
    Strip strip = projected(first_group, first_group, preactivation_);
    with_activation(params_.activation, [&](auto activate) {
      strip.for_each([&](float2& pair, int, int) { pair = map_floats(pair, activate); });
    });
    if (params_.is_gated) {
      strip = strip * projected(first_group + params_.linear_columns() / kGroupColumns,
                                first_group + kHalfGroups, params_.preactivations[1]);
    } else if (residual_.data != nullptr) {
      strip.for_each(
          [&](float2& pair, int group, int half) { pair += residual.pairs[group][half]; });
    }
    write(strip, first_group, output_);
  }

 private:
  static constexpr int kHalfGroups = DecodeShape::kMaxColumns / 2 / kGroupColumns;

  template <int kSources>
  FREENORM_DEVICE void load_terms(const ColumnTerms* sources) const {
    constexpr int kColumns = DecodeShape::kMaxColumns / kSources;
#pragma unroll 1
    for (int i = 0; i < kSources; ++i) {
      const ColumnTerms& source = sources[i];
      terms_.scale.part<kColumns>(i).load(source.scale, first_column_,
                                          source.scale.size > 0 ? 0 : 1);
      terms_.offset.part<kColumns>(i).load(source.offset, first_column_);
      if (params_.splits_norm) {
        terms_.sum.part<kColumns>(i).load(source.sum, first_column_);
      }
    }
  }

  // Calls `function(pair, index)` for each pair of the strip that lies within the matrix, where
  // `index` counts the matrix's elements before it.
  template <class View, class Function>
  FREENORM_DEVICE void for_each_within(const View& matrix, Strip& strip, int first_group,
                                       Function function) const {
    strip.for_each([&](float2& pair, int group, int half) {
      const int row = first_row_ + fragment_row(half);
      const int column = first_column_ + fragment_column(first_group + group);
      if (row < params_.shape.rows && column < matrix.columns) {
        function(pair, row * matrix.row_stride + column);
      }
    });
  }

  [[nodiscard]] FREENORM_DEVICE Strip read_residual(int first_group) const {
    Strip strip{};
    if (residual_.data != nullptr) {
      for_each_within(residual_, strip, first_group, [&](float2& pair, std::int64_t index) {
        pair = residual_.dtype == DType::kFloat32
                   ? static_cast<const float2*>(residual_.data)[index / 2]
                   : unpack<Element>(static_cast<const std::uint32_t*>(residual_.data)[index / 2]);
      });
    }
    return strip;
  }

  FREENORM_DEVICE void write(Strip strip, int first_group, const Matrix& matrix) const {
    for_each_within(matrix, strip, first_group, [&](float2 pair, std::int64_t index) {
      *reinterpret_cast<std::uint32_t*>(static_cast<Element*>(matrix.data) + index) =
          pack<Element>(pair);
    });
  }

  const DecodeParams& params_;
  TileTerms& terms_;
  // These are copied early, as a miss in the constant cache would delay the kernel's end.
  Matrix output_;
  Matrix preactivation_;
  ConstMatrix residual_;
  int linear_;
  int first_row_;
  int first_column_;
};

}  // namespace freenorm::detail
