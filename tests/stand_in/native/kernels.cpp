// Gives each op a CUDA kernel that makes CUDA's checks, reports CUDA's syncs, and then calls the CPU's
// kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>
#include <span>

#include "device.h"

namespace stand_in {
namespace {

using Arguments = std::span<c10::IValue>;
using Names = std::set<std::string_view>;

// These have one kernel for all devices, which picks the device's code in ways that the dispatcher does not
// see.
const Names kWithoutCpuKernel = {"copy_", "convolution", "_convolution", "convolution_backward",
                                 "_grouped_mm"};
// As for views, the CPU's kernels of these touch no data themselves.
const Names kDeviceBlind = {"_reshape_alias", "set_", "is_set_to", "resize_", "native_dropout"};
const Names kDeviceBlindIfSparse = {"_sparse_coo_tensor_with_dims",
                                    "_sparse_coo_tensor_with_dims_and_tensors",
                                    "_nnz",
                                    "_dimI",
                                    "_dimV",
                                    "sparse_dim",
                                    "dense_dim",
                                    "is_coalesced",
                                    "_coalesced_",
                                    "empty",
                                    "empty_like",
                                    "copy_",
                                    "clone",
                                    "zero_",
                                    "copy_sparse_to_sparse_",
                                    "resize_as_sparse_",
                                    "sparse_resize_",
                                    "sparse_resize_and_clear_"};
const Names kIndexing = {"index", "_index_put_impl_"};
const Names kReadByHost = {"_local_scalar_dense",
                           "equal",
                           "nonzero",
                           "masked_select",
                           "bincount",
                           "_unique",
                           "_unique2",
                           "unique_dim",
                           "unique_consecutive",
                           "unique_dim_consecutive",
                           "_coalesce"};
// CUDA adds these up in fp32 and has no integer kernels. Most CPUs are also far faster in fp32 than in bf16.
const Names kProducts = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"};
const Names kOneDtype = {"native_layer_norm", "native_group_norm"};

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) for_each_tensor(item, visit);
}

template <class Change>
void replace_tensors(Arguments values, Change change) {
  for (auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) value = change(value.toTensor());
    if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t index = 0; index < list.size(); ++index)
        if (auto item = list.get(index); item.isTensor() && item.toTensor().defined())
          list.set(index, change(item.toTensor()));
      value = std::move(list);
    }
  }
}

Arguments last(torch::jit::Stack& stack, size_t count) {
  return {stack.data() + stack.size() - count, count};
}

class OnHost : public c10::OperatorKernel {
 public:
  OnHost(const c10::FunctionSchema& schema, std::string name)
      : schema_(schema),
        name_(std::move(name)),
        copies_(name_ == "copy_"),
        indexes_(kIndexing.contains(name_)),
        read_by_host_(kReadByHost.contains(name_)),
        product_(kProducts.contains(name_)),
        one_dtype_(kOneDtype.contains(name_)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    Arguments arguments = last(*stack, schema_.arguments().size());
    c10::DeviceGuard device(common_device(arguments));
    driver->use(current_device());
    if (const char* cause = sync_cause(arguments)) driver->sync(cause);

    Aliases aliases;
    c10::IValue destination = copies_ ? arguments[0] : c10::IValue();
    replace_tensors(arguments, [&](const at::Tensor& tensor) { return aliases.on_host(tensor); });
    replace_devices_and_generators(arguments);
    auto result_dtype = widen(arguments);
    op.callBoxed(stack);
    aliases.write_back();
    replace_tensors(last(*stack, schema_.returns().size()), [&](const at::Tensor& result) {
      return copies_ ? destination.toTensor()
                     : aliases.on_device(result_dtype ? result.to(*result_dtype) : result);
    });
  }

 private:
  c10::Device common_device(Arguments arguments) const {
    std::optional<c10::Device> common;
    auto meet = [&](c10::Device device) {
      TORCH_CHECK(!common || device == *common,
                  "Expected all tensors to be on the same device, but found at least ", "two devices, ",
                  *common, " and ", device, "! (in ", schema_.name(), ")");
      common = device;
    };
    for (size_t index = 0; index < arguments.size(); ++index) {
      const auto& value = arguments[index];
      if (value.isDevice() && !common) common = value.toDevice();
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        bool freed = tensor.is_cuda() && tensor.has_storage() && tensor.numel() && !tensor.storage().data() &&
                     !tensor._is_zerotensor();
        TORCH_CHECK(!freed, "CUDA error: an illegal memory access was encountered (", name_,
                    " on freed memory)");
        if (tensor.is_cpu() ? !may_be_on_host(index, value) : !(copies_ && common)) meet(tensor.device());
      });
    }
    return common.value_or(c10::kCUDA);
  }

  bool may_be_on_host(size_t index, const c10::IValue& value) const {
    const auto& argument = schema_.arguments()[index];
    if (copies_ || argument.name().ends_with("_lengths")) return true;
    if (value.isList()) return indexes_;
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    return value.toTensor().dim() == 0 && !written;
  }

  const char* sync_cause(Arguments arguments) const {
    if (copies_)
      return copy_sync_cause(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
    bool syncs = read_by_host_ || (indexes_ && indexing_syncs(arguments));
    if (name_ == "repeat_interleave") syncs = arguments[1].isNone();
    if (name_ == "histc") syncs = arguments[2].toScalar().toDouble() == arguments[3].toScalar().toDouble();
    if (name_ == "_grouped_mm") syncs = arguments[0].toTensor().scalar_type() != c10::kBFloat16;
    if (name_ == "masked_fill_" || name_ == "index_fill_")
      syncs = arguments.back().isTensor() && arguments.back().toTensor().is_cuda();
    return syncs ? name_.c_str() : nullptr;
  }

  static const char* copy_sync_cause(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
    if (to.is_cuda() == from.is_cuda() || !to.numel()) return nullptr;
    if (non_blocking && is_pinned((to.is_cpu() ? to : from).storage().data())) return nullptr;
    return to.is_cpu() ? "copy to host" : "copy to device";
  }

  // A mask has to be counted, and whatever is on the host copied. One number under one mask is a masked_fill.
  bool indexing_syncs(Arguments arguments) const {
    int indices = 0, masks = 0, on_host = 0;
    for_each_tensor(arguments[1], [&](const at::Tensor& index) {
      ++indices;
      masks += index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
      on_host += index.is_cpu();
    });
    bool puts_number = name_ != "index" && arguments[2].toTensor().is_cpu();
    if (puts_number && indices == 1 && masks == 1) return on_host;
    return masks || on_host || puts_number;
  }

  void replace_devices_and_generators(Arguments arguments) const {
    for (size_t index = 0; index < arguments.size(); ++index) {
      auto& value = arguments[index];
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      if (schema_.arguments()[index].name() == "generator")
        value = draw(value.isNone() ? default_generator(current_device()) : value.toGenerator());
    }
  }

  // Where the two devices take different dtypes, converts the arguments and returns the dtype of the results.
  std::optional<c10::ScalarType> widen(Arguments arguments) const {
    if (arguments.empty() || !arguments[0].isTensor()) return std::nullopt;
    auto dtype = arguments[0].toTensor().scalar_type();
    auto convert = [&](c10::ScalarType wide, c10::ScalarType result) {
      replace_tensors(arguments, [&](const at::Tensor& tensor) { return tensor.to(wide); });
      return result;
    };
    if (product_ || one_dtype_) {
      TORCH_CHECK(!c10::isIntegralType(dtype, true), '"', name_, "_cuda\" not implemented for '", dtype, "'");
      for (const auto& value : arguments)
        for_each_tensor(value, [&](const at::Tensor& tensor) {
          TORCH_CHECK(tensor.scalar_type() == dtype, "expected scalar type ", dtype, " but found ",
                      tensor.scalar_type(), " (in ", schema_.name(), ")");
        });
    }
    if (schema_.is_mutable()) return std::nullopt;
    if (product_ && c10::isReducedFloatingType(dtype)) return convert(c10::kFloat, dtype);
    if (name_ == "histc" && c10::isIntegralType(dtype, false)) return convert(c10::kDouble, dtype);
    if (name_.ends_with("softmax") && arguments.back().isBool() &&
        arguments.back().toBool()) {  // half_to_float
      arguments.back() = false;
      return convert(c10::kFloat, c10::kFloat);
    }
    if (name_.ends_with("softmax_backward_data") && arguments.back().toScalarType() != dtype)
      return std::exchange(arguments.back(), dtype).toScalarType();
    return std::nullopt;
  }

  const c10::FunctionSchema schema_;
  const std::string name_;
  const bool copies_, indexes_, read_by_host_, product_, one_dtype_;
};

template <c10::DispatchKey key>
void as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard device;  // A resize allocates on the current one.
  if (auto& first = last(*stack, op.schema().arguments().size())[0]; first.isTensor())
    if (first.toTensor().is_cuda()) device.reset_device(first.toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<c10::Device> device, std::optional<bool> pinned,
                 std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, device_allocator(), keys, c10::dtype_or_default(dtype), format);
}

bool is_view(const c10::FunctionSchema& schema) {
  return !schema.is_mutable() && !schema.returns().empty() && schema.returns()[0].alias_info();
}

bool is_cpu_only(std::string_view name) {
  return name.ends_with("_for_cpu") || name.ends_with("_for_cpu_backward") || name.starts_with("mkldnn_") ||
         name.find("histogram") != name.npos;
}

}  // namespace

void register_kernels() {
  using c10::DispatchKey;
  using torch::CppFunction;
  auto& dense = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& sparse =
      *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::SparseCUDA, __FILE__, __LINE__);
  dense.impl("empty.memory_format", empty);
  for (const auto& id : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(id);
    if (!op || id.getNamespace() != "aten" ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      continue;
    const std::string name = id.name.substr(std::strlen("aten::")), full_name = toString(id);
    auto on_host = [&] {
      return CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(op->schema(), name));
    };
    bool on_cpu = op->hasKernelForDispatchKey(DispatchKey::CPU) || kWithoutCpuKernel.contains(name);
    if (on_cpu && !is_cpu_only(name) && !op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      // Without an argument, set_ makes a storage.
      bool blind = (is_view(op->schema()) || kDeviceBlind.contains(name)) && full_name != "aten::set_";
      dense.impl(full_name.c_str(),
                 blind ? CppFunction::makeFromBoxedFunction<as_it_is<DispatchKey::CPU>>() : on_host());
    }
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) {
      bool blind = is_view(op->schema()) || kDeviceBlindIfSparse.contains(name);
      sparse.impl(full_name.c_str(),
                  blind ? CppFunction::makeFromBoxedFunction<as_it_is<DispatchKey::SparseCPU>>() : on_host());
    }
  }
}

}  // namespace stand_in
