// Joins the device to torch, and to the Python half, which decides what a context or a sync means.
#include <torch/library.h>

#include "device.h"

namespace stand_in {
namespace {

// Returns the text of an error to raise, or null.
const char* (*observer)(const char* kind, const char* name, int device);
int (*count_devices)();
std::atomic<bool> has_context[kMaxDevices];

struct ObservedDriver : Driver {
  c10::DeviceIndex device_count() const override { return count_devices(); }
  void use(c10::DeviceIndex index) const override {
    if (index < kMaxDevices && has_context[index]) return;
    report("context", "", index);
    has_context[index] = true;
  }
  void sync(const char* cause) const override { report("sync", cause, current_device()); }
};

struct DeviceHooks : Hooks {
  bool hasCUDA() const override { return count_devices() > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  int getNumGPUs() const override { return count_devices(); }
  c10::DeviceIndex deviceCount() const override { return count_devices(); }
  c10::DeviceIndex current_device() const override { return stand_in::current_device(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  std::string showConfig() const override { return "  - CUDA stand-in\n"; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index < 0 ? current_device() : index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(index); }
};

}  // namespace

void report(const char* kind, const char* name, c10::DeviceIndex index) {
  const char* error = observer(kind, name, index);
  TORCH_CHECK(!error, error);
}

extern "C" void stand_in_register_device(decltype(observer) observe, decltype(count_devices) count) {
  observer = observe;
  count_devices = count;
  driver = new ObservedDriver;
  replace_hooks<DeviceHooks>();
  c10::SetAllocator(c10::kCUDA, device_allocator());
  // A forked child inherits no context.
  pthread_atfork(nullptr, nullptr, [] { std::fill_n(has_context, kMaxDevices, false); });
  register_kernels();
  register_attention();
}

TORCH_LIBRARY_FRAGMENT(stand_in, library) {
  library.def("open_context", [](int64_t index) { driver->use(index); });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("host_alias", [](const at::Tensor& tensor) { return Aliases().on_host(tensor); });
}

}  // namespace stand_in
