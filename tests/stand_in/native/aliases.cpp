#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/core/CPUAllocator.h>

#include "device.h"

namespace stand_in {
namespace {

c10::Storage storage_of(c10::DataPtr data, size_t bytes, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true};
}

void copy_layout(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

at::Tensor dense_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  c10::DispatchKeySet keys(key);
  if (model._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  copy_layout(model, tensor);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

at::Tensor sparse_like(const at::Tensor& model, const at::Tensor& indices, const at::Tensor& values) {
  auto options = values.options().layout(c10::kSparse);
  return at::_sparse_coo_tensor_unsafe(indices, values, model.sizes(), options, model.is_coalesced());
}

}  // namespace

c10::Storage Aliases::on_host(const c10::Storage& storage) {
  for (const auto& pair : storages_)
    if (pair.device.is_alias_of(storage)) return pair.host;
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(const_cast<void*>(storage.data()), new c10::Storage(storage), release, c10::kCPU);
  storages_.push_back(
      {storage, storage_of(std::move(data), storage.nbytes(), c10::GetDefaultCPUAllocator())});
  return storages_.back().host;
}

c10::Storage Aliases::on_device(const c10::Storage& host) {
  auto known = std::ranges::find_if(storages_, [&](const auto& pair) { return pair.host.is_alias_of(host); });
  if (known != storages_.end() && known->device.data() == host.data()) return known->device;
  // The kernel has made or resized this storage. The device takes the memory, and the host keeps a loan of
  // it.
  void* address = const_cast<void*>(host.data());
  auto data = adopt(host.set_data_ptr(c10::DataPtr(address, c10::kCPU)), host.nbytes());
  if (known == storages_.end()) {
    storages_.push_back({storage_of(std::move(data), host.nbytes(), device_allocator()), host});
    return storages_.back().device;
  }
  known->device.set_data_ptr_noswap(std::move(data));
  known->device.set_nbytes(host.nbytes());
  return known->device;
}

at::Tensor Aliases::on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  for (const auto& pair : tensors_)
    if (pair.device.is_same(tensor)) return pair.host;
  at::Tensor host = tensor.is_sparse()
                        ? sparse_like(tensor, on_host(tensor._indices()), on_host(tensor._values()))
                        : dense_like(tensor, on_host(tensor.storage()), c10::DispatchKey::CPU);
  tensors_.push_back({tensor, host});
  return host;
}

at::Tensor Aliases::on_device(const at::Tensor& host) {
  if (!host.defined()) return host;
  for (const auto& pair : tensors_)
    if (pair.host.is_same(host)) return pair.device;
  if (host.is_sparse()) return sparse_like(host, on_device(host._indices()), on_device(host._values()));
  TORCH_CHECK(host.layout() == c10::kStrided && !host.is_nested(),
              "the stand-in has dense and COO tensors only");
  return dense_like(host, on_device(host.storage()), c10::DispatchKey::CUDA);
}

void Aliases::write_back() {
  for (const auto& [tensor, host] : tensors_) {
    if (host.is_sparse()) {
      auto* sparse = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
      auto indices = on_device(host._indices()), values = on_device(host._values());
      bool unchanged = indices.is_alias_of(sparse->indices()) && values.is_alias_of(sparse->values());
      if (!unchanged || host._nnz() != sparse->nnz()) {
        sparse->raw_resize_(host.sparse_dim(), host.dense_dim(), host.sizes());
        sparse->set_indices_and_values_unsafe(indices, values);
      }
      sparse->set_coalesced(host.is_coalesced());
      continue;
    }
    if (auto storage = on_device(host.storage()); !storage.is_alias_of(tensor.storage()))
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
        host.storage_offset() != tensor.storage_offset())
      copy_layout(host, tensor);
  }
}

}  // namespace stand_in
