#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "guard.h"

namespace stand_in {

// driver.cpp
// Tells the tests of something that is no sync, such as the choice of a kernel.
void report(const char* kind, const char* name, c10::DeviceIndex);

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
// Makes host memory count as the current device's, and carry its name.
c10::DataPtr adopt(c10::DataPtr host, size_t bytes);

// random.cpp
const at::Generator& default_generator(c10::DeviceIndex);
at::Generator new_generator(c10::DeviceIndex);
// A CPU generator for one op. It moves the CUDA generator on.
at::Generator draw(const at::Generator&);

// The tensors of one op, as the CPU's kernel sees them: the same bytes under the other device's name.
class Aliases {
 public:
  at::Tensor on_host(const at::Tensor& tensor);
  // For a result of the kernel, be it new, an argument or a view of one.
  at::Tensor on_device(const at::Tensor& host);
  // Passes on what the kernel has changed about its arguments' sizes and storages.
  void write_back();

 private:
  c10::Storage on_host(const c10::Storage&);
  c10::Storage on_device(const c10::Storage&);

  template <class T>
  struct Pair {
    T device, host;
  };
  c10::SmallVector<Pair<at::Tensor>, 6> tensors_;
  c10::SmallVector<Pair<c10::Storage>, 6> storages_;
};

// kernels.cpp, attention.cpp
void register_kernels();
void register_attention();

}  // namespace stand_in
