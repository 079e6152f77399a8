#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

namespace stand_in {

constexpr c10::DeviceIndex kMaxDevices = 8;

// What the rest of the stand-in changes about the guard. By default there are eight devices and nobody
// watches.
struct Driver {
  virtual ~Driver() = default;
  virtual c10::DeviceIndex device_count() const { return kMaxDevices; }
  // Real CUDA would need a context on this device now.
  virtual void use(c10::DeviceIndex) const {}
  // The host would wait for the device now.
  virtual void sync(const char* /*cause*/) const {}
};
extern const Driver* driver;

c10::DeviceIndex current_device();

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

// torch makes its hooks once, while it is imported, and hands out that object from then on. Hooks have no
// data, so building ours in its place works whichever was loaded first.
template <class T>
void replace_hooks() {
  static_assert(sizeof(T) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) T();
}

}  // namespace stand_in
