// cuBLASLt is column-major, so it sees each row-major matrix transposed, and computes
// product.T = weight @ x.T.
#include "host/runtime/cublaslt.h"

#include <cublasLt.h>

#include <array>
#include <bit>

#include "device/layout.h"
#include "host/runtime/per_device.h"
#include "host/runtime/split_k.h"

namespace freenorm::detail {
namespace {

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail(StatusCode::kCudaError, "cuBLASLt: ", action,
         " failed: ", cublasLtGetStatusString(status));
  }
}

// The handles are never destroyed: at exit, the CUDA context may be gone already.
cublasLtHandle_t current_handle() {
  static PerDevice<cublasLtHandle_t> handles;
  return handles.get([](int) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "creating a handle");
    return handle;
  });
}

cublasLtMatrixLayoutOpaque_t layout_of(const ConstMatrix& matrix) {
  const cudaDataType type = matrix.dtype == DType::kFloat32   ? CUDA_R_32F
                            : matrix.dtype == DType::kFloat16 ? CUDA_R_16F
                                                              : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout;
  check(cublasLtMatrixLayoutInit(&layout, type, matrix.columns, matrix.rows,
                                 pitch(matrix) / size_of(matrix.dtype)),
        "describing a matrix");
  return layout;
}

// The alignment to tell cuBLASLt's heuristic, which otherwise assumes 256 bytes.
std::uint32_t alignment_of(const ConstMatrix& matrix) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(matrix.data) |
                              static_cast<std::uintptr_t>(pitch(matrix)) | 256U;
  return 1U << std::countr_zero(bits);
}

// One product in cuBLASLt's terms: d = a @ b + c.
class Gemm {
 public:
  Gemm(const ConstMatrix& x, const ConstMatrix& weight, const std::optional<ConstVector>& bias,
       const ConstMatrix& addend, const Matrix& product, Workspace workspace)
      : matrices_{as_stored(weight), as_stored(x), addend},
        product_(product),
        k_(x.columns),
        workspace_(workspace),
        a_(layout_of(matrices_[0])),
        b_(layout_of(matrices_[1])),
        c_(layout_of(addend)),
        d_(layout_of(product)) {
    check(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a GEMM");
    describe(CUBLASLT_MATMUL_DESC_TRANSA, is_row_major(weight) ? CUBLAS_OP_T : CUBLAS_OP_N);
    describe(CUBLASLT_MATMUL_DESC_TRANSB, is_row_major(x) ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (bias) {
      describe(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, reinterpret_cast<std::uintptr_t>(bias->data));
    }
  }

  void run(float share_of_addend, Stream stream) {
    const cublasLtMatmulAlgo_t algorithm = with_every_term(fastest_algorithm());
    const float one = 1;
    check(cublasLtMatmul(handle_, &operation_, &one, matrices_[0].data, &a_, matrices_[1].data, &b_,
                         &share_of_addend, matrices_[2].data, &c_, product_.data, &d_, &algorithm,
                         workspace_.data, workspace_.bytes, stream),
          "the GEMM");
  }

 private:
  template <class Value>
  void describe(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, attribute, &value, sizeof value),
          "describing a GEMM");
  }

  cublasLtMatmulAlgo_t fastest_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference), "setting preferences");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
            "setting preferences");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_.bytes});
    if (product_.dtype != DType::kFloat32) {  // Other reduction schemes might round partial sums.
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    }
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(matrices_[0]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(matrices_[1]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(matrices_[2]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product_));

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_, &operation_, &a_, &b_, &c_, &d_, &preference, 1,
                                         &best, &found),
          "choosing an algorithm");
    check(found > 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED, "choosing an algorithm");
    return best.algo;
  }

  // Changes the algorithm's split of K if it would drop terms. See split_k.h.
  cublasLtMatmulAlgo_t with_every_term(const cublasLtMatmulAlgo_t& algorithm) {
    std::int32_t splits = 0;
    std::size_t written = 0;
    check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                               sizeof splits, &written),
          "reading an algorithm");
    if (!drops_terms(k_, splits)) {
      return algorithm;
    }
    return split(algorithm, nearest_whole_split(k_, splits, [&](int other) {
                   return can_run(split(algorithm, other));
                 }));
  }

  static cublasLtMatmulAlgo_t split(cublasLtMatmulAlgo_t algorithm, std::int32_t splits) {
    const auto configure = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
      check(cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, sizeof value),
            "changing an algorithm");
    };
    configure(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, splits);
    if (splits == 1) {
      configure(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, CUBLASLT_REDUCTION_SCHEME_NONE);
    }
    return algorithm;
  }

  bool can_run(const cublasLtMatmulAlgo_t& algorithm) {
    cublasLtMatmulHeuristicResult_t needs{};
    return cublasLtMatmulAlgoCheck(handle_, &operation_, &a_, &b_, &c_, &d_, &algorithm, &needs) ==
               CUBLAS_STATUS_SUCCESS &&
           needs.workspaceSize <= workspace_.bytes;
  }

  cublasLtHandle_t handle_ = current_handle();
  std::array<ConstMatrix, 3> matrices_;  // a, b and c, as they are stored.
  Matrix product_;
  std::int64_t k_;
  Workspace workspace_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_;
  cublasLtMatrixLayoutOpaque_t b_;
  cublasLtMatrixLayoutOpaque_t c_;
  cublasLtMatrixLayoutOpaque_t d_;
};

}  // namespace

void require_suits_cublas(const char* name, const ConstMatrix& matrix) {
  if (!has_little_padding(matrix)) {
    fail(StatusCode::kUnsupported, name, " has more than ", kMaxCublasPadding,
         " bytes between its rows, the limit on the unfused path");
  }
  if (!suits_cublas(matrix)) {
    fail(StatusCode::kUnsupported, name, " has rows that start ", pitch(matrix),
         " bytes apart; the unfused path needs fewer than ", kCublasPitchLimit);
  }
}

void multiply(const ConstMatrix& x, const ConstMatrix& weight,
              const std::optional<ConstVector>& bias, const Matrix& product, Workspace workspace,
              Stream stream, const std::optional<ConstMatrix>& addend) {
  if (x.columns == 0) {
    if (!addend) {
      detail::check(
          cudaMemset2DAsync(product.data, pitch(product), 0,
                            product.columns * size_of(product.dtype), product.rows, stream),
          "clearing the product");
    }
    return;
  }
  require_suits_cublas("x", as_stored(x));
  require_suits_cublas("weight", as_stored(weight));
  // Gives a new thread its current context, without which cuBLASLt fails to launch some kernels.
  cudaStreamCaptureStatus unused{};
  detail::check(cudaStreamIsCapturing(stream, &unused), "using the stream");
  Gemm(x, weight, bias, addend.value_or(product), product, workspace).run(addend ? 1 : 0, stream);
}

}  // namespace freenorm::detail
