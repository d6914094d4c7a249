// FlashNormAttention's short-KV backward pass: the gradients of the attention, the norms and the
// residuals in one kernel.
//
// A CTA has one head, and keeps one KV block in place while a segment's tiles go by. With more keys
// than that, the segment goes by again for each KV block. The pre-norm's backward pass is linear,
// so each time adds its own part to the gradient of q.
#include <cutlass/arch/reg_reconfig.h>

#include "attention/peer_cta.cuh"
#include "attention/short_keys/backward_keys.cuh"
#include "attention/short_keys/backward_rows.cuh"
#include "device/built_dtypes.h"

namespace freenorm::detail {
namespace {

constexpr int kThreads = kShortWarpGroups * kWarpGroupSize;
constexpr int kKeyRegisters = 224;
constexpr int kRowRegisters = 56;
static_assert(kKeyBoxes * kKeyRegisters + kRowRegisters <=
              kShortWarpGroups * registers_at_launch(kThreads));

template <class Element, bool kIsBare, bool kHasKvBlocks>
__global__ __launch_bounds__(kThreads, 1) void short_attention_backward(
    const __grid_constant__ ShortKeysParams params,
    const __grid_constant__ ShortKeysGradients grads) {
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto& storage = *reinterpret_cast<BackwardStorage*>(shared_memory);
  const int seat =
      take_seat(params.queues, storage.ticket, [&](int) { return params.schedule.units(); });
  const PeerCta<BackwardExchange, kHeadSize, kShortWarps> cta(params, seat, params.heads,
                                                              storage.mailbox);
  const bool owns_keys = cta.warp < kKeyWarps;
  cta.join(
      storage.norms, [&] { storage.initialize(); },
      [&] { storage.source.start(params, seat, clearing_parts(params, grads, cta.head())); });
  if (owns_keys) {
    cutlass::arch::warpgroup_reg_alloc<kKeyRegisters>();
    // The key warps zero the padding while the first tile is on its way.
    cta.zero_padding(grads.grad_q, params.schedule.sequences, params.schedule.peer_groups,
                     threadIdx.x, kKeyWarps * kWarpSize);
    KeyOwner<Element, kIsBare, kHasKvBlocks>(params, grads, storage, cta.exchange, cta.head(),
                                             cta.warp)
        .run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kRowRegisters>();
    // Sharing cta.warp with the key warps would cost these warps a register.
    const int warp = uniform_warp_index();
    RowPreparer<Element, kIsBare, kHasKvBlocks>(params, grads, storage, cta.exchange, cta.head(),
                                                warp)
        .run();
  }
  cta.leave();
}

}  // namespace

AttentionKernel short_keys_backward_kernel(ShortKeysKind kind) {
  return find_instance<kBuiltDTypes>(kind.dtype, [&]<DType kDType>() {
    return find_instance<kEither>(kind.is_bare, [&]<bool kIsBare>() {
      return find_instance<kEither>(kind.has_kv_blocks, [&]<bool kHasKvBlocks>() {
        if constexpr (kHasKvBlocks && most_backward_kv_blocks(kDType) == 1) {
          return AttentionKernel{};
        } else {
          const auto kernel = short_attention_backward<ElementOf<kDType>, kIsBare, kHasKvBlocks>;
          return AttentionKernel{reinterpret_cast<const void*>(kernel), kThreads,
                                 sizeof(BackwardStorage)};
        }
      });
    });
  });
}

}  // namespace freenorm::detail
