// Completes the gradients of K and V for the sequences that no single stretch had whole.
//
// A CTA has some of one head's keys. It takes the sequence that its stretch began but did not
// finish, if there is one, and its share of the empty sequences.
#include <algorithm>

#include "attention/short_keys/params.h"
#include "device/built_dtypes.h"
#include "device/chunk.cuh"
#include "device/launch.cuh"

namespace freenorm::detail {
namespace {

constexpr int kRowChunks = kHeadSize / kChunkElements;
constexpr int kCtaKeys = 16;

struct FinishParams {
  AttentionSchedule schedule;
  KeyGradient gradients[2];
};

// One thread's chunk of one key.
template <class Element>
class KeyChunk {
 public:
  FREENORM_DEVICE explicit KeyChunk(const KeyGradient& gradient)
      : gradient_(gradient),
        heads_(static_cast<int>(gradient.view.heads)),
        key_(blockIdx.y * kCtaKeys + threadIdx.x / kRowChunks),
        column_(threadIdx.x % kRowChunks * kChunkElements) {}

  [[nodiscard]] FREENORM_DEVICE int stretch() const { return blockIdx.x / heads_; }

  FREENORM_DEVICE void add_part(WideChunk& total, int stretches_on) const {
    WideChunk part;
    read_chunk(gradient_.part_of(blockIdx.x + stretches_on * heads_, stretches_on == 0) +
                   key_ * kHeadSize + column_,
               part);
    for_each_element([&](int i) { total[i] += part[i]; });
  }

  FREENORM_DEVICE void write(int sequence, const WideChunk& values) const {
    const Heads& view = gradient_.view;
    if (key_ < view.tokens) {
      Element* place = static_cast<Element*>(view.data) + sequence * view.batch_stride +
                       key_ * view.token_stride + blockIdx.x % heads_ * view.head_stride + column_;
      write_chunk(place, values);
    }
  }

 private:
  const KeyGradient& gradient_;
  int heads_;
  int key_;
  int column_;
};

template <class Element>
__global__ __launch_bounds__(kCtaKeys* kRowChunks) void finish_key_gradients(
    const __grid_constant__ FinishParams params) {
  const AttentionSchedule& schedule = params.schedule;
  const KeyChunk<Element> chunk(params.gradients[blockIdx.z]);

  cudaGridDependencySynchronize();
  __shared__ SplitSequence open;
  if (threadIdx.x < kWarpSize) {
    open = schedule.left_open(chunk.stretch());
  }
  // Sequences are assigned to the stretches in round-robin order. This calls `function(sequence)`
  // for the empty ones among this one's, from its `first` on.
  const auto for_each_empty = [&](int first, int step, auto function) {
    const Sequences& all = schedule.sequences;
    for (std::int64_t turn = chunk.stretch() + std::int64_t{first} * schedule.stretches();
         turn < all.count; turn += step * schedule.stretches()) {
      if (const auto sequence = static_cast<int>(turn);
          all.offset(sequence + 1) <= all.offset(sequence)) {
        function(sequence);
      }
    }
  };
  bool found_empty = false;
  for_each_empty(threadIdx.x, blockDim.x, [&](int) { found_empty = true; });
  if (__syncthreads_or(found_empty)) {  // Also guards reading `open`.
    for_each_empty(0, 1, [&](int sequence) { chunk.write(sequence, {}); });
  }

  if (open.stretches > 0) {
    WideChunk total = {};
#pragma unroll 4
    for (int stretches_on = 0; stretches_on < open.stretches; ++stretches_on) {
      chunk.add_part(total, stretches_on);
    }
    chunk.write(open.sequence, total);
  }
}

}  // namespace

cudaError_t launch_finish_key_gradients(const AttentionSchedule& schedule,
                                        const KeyGradient& grad_k, const KeyGradient& grad_v,
                                        cudaStream_t stream) {
  FinishParams params{schedule, {grad_k.wanted() ? grad_k : grad_v, grad_v}};
  const Heads& view = params.gradients[0].view;
  if (!params.gradients[0].wanted() || view.batch == 0) {
    return cudaSuccess;
  }
  if (schedule.peer_groups == 0) {
    // There are no tokens, but the sequences still need their zeros.
    constexpr int kEnoughPeerGroups = 128;
    params.schedule.peer_groups = std::min(schedule.sequences.count, kEnoughPeerGroups);
  }
  const dim3 ctas(params.schedule.stretches() * view.heads,
                  ceil_div<std::int64_t>(view.tokens, kCtaKeys),
                  grad_k.wanted() && grad_v.wanted() ? 2 : 1);
  const auto kernel = find_instance<kBuiltDTypes>(
      view.dtype, [&]<DType kDType>() { return &finish_key_gradients<ElementOf<kDType>>; });
  return launch_plain(
      kernel, {.ctas = ctas, .threads = kCtaKeys * kRowChunks, .mode = LaunchMode::kProgrammatic},
      stream, params);
}

}  // namespace freenorm::detail
