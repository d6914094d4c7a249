// Each head group keeps one head and moves down a stripe of rows, so its sums stay in registers.
#include <cfloat>

#include "device/launch.cuh"
#include "heads/head_slice.cuh"
#include "heads/streaming_heads.h"

namespace freenorm::detail {
namespace {

// A warp may have heads of several kinds, and rows past the end. All its threads still take part in
// each sum over a head. The sums for biases take a quarter of the registers, without which the
// compiler must find every address anew for each row.
template <bool kInChunks, bool kSumsBiases>
class BackwardStripe {
 public:
  FREENORM_DEVICE explicit BackwardStripe(const HeadsBackwardParams& params)
      : params_(params),
        thread_(params.transform.layout, params.grid.group_size),
        place_(params.grid.place(blockIdx.x, thread_.group())),
        kind_(place_.head < first_head(kKey)     ? kQuery
              : place_.head < first_head(kValue) ? kKey
                                                 : kValue) {}

  FREENORM_DEVICE void run() {
    const auto rows = static_cast<unsigned>(params_.rows);
#pragma unroll 1
    for (unsigned first = 0; first < rows; first += params_.grid.stripes) {
      const unsigned row = first + place_.stripe;
      // With a norm, instructions set the pace. Without one, a single row in flight is too few.
      if (const unsigned next = row + params_.grid.stripes;
          !params_.transform.has_norm && has_stripe() && next < rows) {
        thread_.prefetch(params_.gradients[kind_].grad_output.data, grad_at(next));
      }
      take(row, has_stripe() && row < rows);
    }
    write_cta_sums(weight_sums_, params_.parts.weights);
    if constexpr (kSumsBiases) {
      write_cta_sums(norm_bias_sums_, params_.parts.norm_biases);
      if (params_.parts.bias != nullptr && has_stripe()) {
        const std::int64_t head = std::int64_t{place_.stripe} * params_.grid.heads + place_.head;
        thread_.write(bias_sums_, params_.parts.bias + head * size());
      }
    }
  }

 private:
  [[nodiscard]] FREENORM_DEVICE int size() const { return params_.transform.layout.size; }
  [[nodiscard]] FREENORM_DEVICE bool has_stripe() const {
    return place_.stripe < params_.grid.stripes;
  }
  [[nodiscard]] FREENORM_DEVICE int first_head(int kind) const {
    const auto heads = [&](int of) {
      return kind > of ? static_cast<int>(params_.gradients[of].grad_output.heads) : 0;
    };
    return heads(kQuery) + heads(kKey);
  }

  [[nodiscard]] FREENORM_DEVICE int own_head() const { return place_.head - first_head(kind_); }

  [[nodiscard]] FREENORM_DEVICE std::int64_t grad_at(unsigned row) const {
    const auto& source = params_.gradients[kind_].grad_output;
    const auto tokens = static_cast<unsigned>(source.tokens);
    const std::int64_t head = own_head() * source.head_stride;
    if (source.batch_stride == tokens * source.token_stride) {  // This needs no division.
      return head + row * source.token_stride;
    }
    return head + row / tokens * source.batch_stride + row % tokens * source.token_stride;
  }

  FREENORM_DEVICE void take(unsigned row, bool is_inside) {
    const auto& [source, destination] = params_.gradients[kind_];
    const auto& [normalized, rstds] = params_.saves;
    PackedSlice packed_grad;
    PackedSlice packed_normalized;
    float rstd = 0;
    SliceAngles angles;
    if (is_inside) {
      packed_grad = thread_.fetch(source.data, grad_at(row));
    }
    if (is_inside && kind_ != kValue) {
      if (params_.transform.has_norm) {
        packed_normalized =
            thread_.fetch(normalized.data, row * normalized.row_stride + place_.head * size());
        rstd = static_cast<const float*>(rstds.data)[row * rstds.row_stride + place_.head];
      }
      angles = thread_.angles(params_.transform.tables, row);
    }
    SliceValues grad = packed_grad.unpacked(source.dtype);
    thread_.template rotate<-1>(grad, angles);
    if (params_.transform.has_norm) {
      through_norm(grad, packed_normalized.unpacked(normalized.dtype), rstd);
    }
    if (is_inside) {
      thread_.write(grad, destination, row, own_head());
      for_each_in_slice([&](int i) { bias_sums_[i] += grad[i]; });
    }
  }

  // The saved head was rounded, so it is not quite of unit length or zero mean. It is normalized
  // again, which gives the exact gradient at the product that it stands for.
  FREENORM_DEVICE void through_norm(SliceValues& grad, SliceValues normalized, float rstd) {
    const NormParams& norm = params_.transform.norms[kind_ == kQuery ? kQuery : kKey];
    // FLT_MIN keeps the zeros of a row past the end from turning into NaN.
    rstd *= thread_.normalize(normalized, norm.subtracts_mean, norm.eps * rstd * rstd + FLT_MIN);
    SliceValues weight = thread_.read(norm.weight);
    const bool is_transformed = kind_ != kValue;
    if (is_transformed) {
      for_each_in_slice([&](int i) {
        norm_bias_sums_[i] += grad[i];
        weight_sums_[i] = fmaf(grad[i], normalized[i], weight_sums_[i]);
        grad[i] *= norm.gain_offset + weight[i];
      });
    }
    const float along = thread_.mean([&](int i) { return grad[i] * normalized[i]; });
    const float centre = norm.subtracts_mean ? thread_.mean([&](int i) { return grad[i]; }) : 0;
    if (is_transformed) {
      for_each_in_slice(
          [&](int i) { grad[i] = (grad[i] - centre - along * normalized[i]) * rstd; });
    }
  }

  // Adds up the sums of the CTA's query heads, and those of its key heads, in the groups' order.
  FREENORM_DEVICE void write_cta_sums(const SliceValues& sums,
                                      float* const (&parts)[kTransformedKinds]) const {
    __shared__ __align__(16) float group_sums[kHeadCtaThreads * kSliceElements];
    __shared__ int group_kinds[kHeadCtaThreads];
    if (parts[kQuery] == nullptr && parts[kKey] == nullptr) {
      return;
    }
    __syncthreads();  // Guards overwriting the sums of the previous call.
    thread_.write(sums, &group_sums[thread_.group() * size()]);
    if (thread_.column(0) == 0) {
      group_kinds[thread_.group()] = kind_;
    }
    __syncthreads();  // Guards reading them.
    const int groups = params_.grid.groups_per_cta();
#pragma unroll 1
    for (int index = threadIdx.x; index < kTransformedKinds * size(); index += kHeadCtaThreads) {
      const int kind = index < size() ? kQuery : kKey;
      const int column = index - kind * size();
      float total = 0;
#pragma unroll 4
      for (int group = 0; group < groups; ++group) {
        total += group_kinds[group] == kind ? group_sums[group * size() + column] : 0;
      }
      if (parts[kind] != nullptr) {
        parts[kind][std::int64_t{blockIdx.x} * size() + column] = total;
      }
    }
  }

  const HeadsBackwardParams& params_;
  HeadThread<kInChunks> thread_;
  HeadGrid::Place place_;
  int kind_;
  SliceValues weight_sums_;
  SliceValues norm_bias_sums_;
  SliceValues bias_sums_;
};

template <bool kInChunks, bool kSumsBiases>
__global__ __launch_bounds__(kHeadCtaThreads, kInChunks ? 2 : 1) void heads_backward_kernel(
    const __grid_constant__ HeadsBackwardParams params) {
  BackwardStripe<kInChunks, kSumsBiases>(params).run();
}

}  // namespace

cudaError_t launch_heads_backward(const HeadsBackwardParams& params, cudaStream_t stream) {
  const bool in_chunks =
      suits_chunks(params.transform) && suits_chunks(params.saves.normalized) &&
      std::ranges::all_of(params.gradients, [](const HeadGradient& gradient) {
        return suits_tensor_map(gradient.grad_output) && suits_chunks(gradient.grad_product);
      });
  const HeadParts& parts = params.parts;
  const bool sums_biases = parts.bias != nullptr || parts.norm_biases[kQuery] != nullptr ||
                           parts.norm_biases[kKey] != nullptr;
  const auto kernel = !in_chunks    ? heads_backward_kernel<false, true>
                      : sums_biases ? heads_backward_kernel<true, true>
                                    : heads_backward_kernel<true, false>;
  return launch_plain(kernel, {static_cast<unsigned>(params.grid.ctas()), kHeadCtaThreads}, stream,
                      params);
}

}  // namespace freenorm::detail
