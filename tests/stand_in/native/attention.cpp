// Chooses attention's kernel by CUDA's rules, for a card without cuDNN's attention. attention.py has the
// kernels.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "device.h"

namespace stand_in {
namespace {

bool equal(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }

at::SDPBackend choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, bool masked,
                      bool causal, bool grouped) {
  auto suits = [&](const at::Tensor& tensor) {
    return tensor.dim() == 4 && equal(tensor.sym_stride(3), 1) &&
           equal(tensor.sym_size(0), query.sym_size(0));
  };
  if (!suits(query) || !suits(key) || !suits(value)) return at::SDPBackend::math;
  bool half = c10::isReducedFloatingType(query.scalar_type());
  bool same_heads = equal(query.sym_size(1), key.sym_size(1));
  auto width = query.sym_size(3), value_width = value.sym_size(3);
  if (at::globalContext().userEnabledFlashSDP() && half && !masked && (same_heads || grouped) &&
      equal(width, value_width) && width <= 256 && (!causal || equal(query.sym_size(2), key.sym_size(2))))
    return at::SDPBackend::flash_attention;
  int64_t alignment = half ? 8 : 4;
  if (at::globalContext().userEnabledMemEfficientSDP() && (half || query.scalar_type() == c10::kFloat) &&
      same_heads && equal(width % alignment, 0) && equal(value_width % alignment, 0))
    return at::SDPBackend::efficient_attention;
  return at::SDPBackend::math;
}

int64_t choice(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const std::optional<at::Tensor>& mask, double, bool causal, std::optional<double>,
               bool grouped) {
  // CUDA reads the card's properties here, for fake tensors too.
  TORCH_CHECK(driver->device_count(), "No CUDA GPUs are available");
  auto backend = choose(query, key, value, mask && mask->defined(), causal, grouped);
  bool math = backend == at::SDPBackend::math;
  TORCH_CHECK(!math || at::globalContext().userEnabledMathSDP(), "No available kernel. Aborting execution.");
  if (!query.key_set().has(c10::DispatchKey::Python))
    report("attention",
           math                                         ? "math"
           : backend == at::SDPBackend::flash_attention ? "flash"
                                                        : "efficient",
           query.device().index());
  return static_cast<int64_t>(backend);
}

}  // namespace

void register_attention() { at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choice); }

}  // namespace stand_in
