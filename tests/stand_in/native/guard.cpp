// Each thread's current device and streams, and events. Work is done when it is issued, so nothing ever
// waits.
#include "guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

namespace stand_in {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Clock = std::chrono::steady_clock;

const Driver default_driver;
thread_local DeviceIndex thread_device = 0;
thread_local c10::StreamId thread_streams[kMaxDevices] = {};
std::atomic<c10::StreamId> last_stream{0};

DeviceIndex index_of(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : thread_device;
  TORCH_CHECK(index < kMaxDevices, "CUDA error: invalid device ordinal");
  return index;
}

Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return driver->device_count(); }

  Device getDevice() const override { return Device(c10::kCUDA, thread_device); }
  void setDevice(Device device) const override { thread_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(thread_device, index_of(device)));
  }

  Stream getStream(Device device) const override {
    return stream_on(device, thread_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    driver->use(index_of(device));
    return stream_on(device, ++last_stream);
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(thread_streams[index_of(stream.device())], stream.id()));
  }
  bool queryStream(const Stream&) const override { return true; }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    driver->use(stream.device_index());
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void synchronizeEvent(void* event) const override {
    if (event) driver->sync("Event.synchronize");
  }
  void synchronizeStream(const Stream& stream) const override {
    driver->use(stream.device_index());
    driver->sync("Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex index) const override {
    driver->use(index_of(Device(c10::kCUDA, index)));
    driver->sync("synchronize");
  }
};

}  // namespace

const Driver* driver = &default_driver;

DeviceIndex current_device() { return thread_device; }

extern "C" void stand_in_register_guard() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  replace_hooks<Hooks>();
}

}  // namespace stand_in
