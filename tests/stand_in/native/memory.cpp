// Device memory and pinned memory. Both are the host's, under another name and counted.
#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <map>

#include "device.h"

namespace stand_in {
namespace {

constexpr int64_t kBlockBytes = 512;  // CUDA's caching allocator rounds up to this.

struct Usage {
  std::atomic<int64_t> bytes{0}, peak_bytes{0};
} usage[kMaxDevices];
int64_t capacity_bytes;

struct Block {
  c10::DataPtr host;
  int64_t bytes;
  c10::DeviceIndex device;
  ~Block() { usage[device].bytes -= bytes; }
};

void check_room(int64_t bytes) {
  int64_t free_bytes = capacity_bytes - usage[current_device()].bytes;
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= free_bytes, "CUDA out of memory. Tried to allocate ", bytes,
                   " bytes. GPU ", int{current_device()}, " has a total capacity of ", capacity_bytes,
                   " bytes of which ", free_bytes, " bytes is free.");
}

struct DeviceMemory : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    driver->use(current_device());
    check_room(bytes);
    return adopt(c10::GetDefaultCPUAllocator()->allocate(bytes), bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex index) override {
    usage[index].peak_bytes = usage[index].bytes.load();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* stat :
         {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes, &stats.requested_bytes}) {
      stat->front().current = usage[index].bytes;
      stat->front().peak = usage[index].peak_bytes;
    }
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    driver->use(index);
    return {capacity_bytes - usage[index].bytes, capacity_bytes};
  }
};

struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(driver->device_count(), "No CUDA GPUs are available");
    bytes = std::max<size_t>(bytes, 1);
    auto* data = static_cast<char*>(c10::GetDefaultCPUAllocator()->raw_allocate(bytes));
    std::lock_guard lock(mutex);
    starts[data + bytes] = data;
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    starts.erase(starts.upper_bound(data));
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }
  static inline std::mutex mutex;
  static inline auto& starts = *new std::map<const void*, const void*>;  // of each block, by its end
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceMemory;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedMemory;
  return allocator;
}

bool is_pinned(const void* data) {
  std::lock_guard lock(PinnedMemory::mutex);
  auto block = PinnedMemory::starts.upper_bound(data);
  return block != PinnedMemory::starts.end() && block->second <= data;
}

c10::DataPtr adopt(c10::DataPtr host, size_t bytes) {
  c10::DeviceIndex index = current_device();
  int64_t rounded = (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  check_room(rounded);
  usage[index].peak_bytes = std::max<int64_t>(usage[index].peak_bytes, usage[index].bytes += rounded);
  void* data = host.get();
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  return {data, new Block{std::move(host), rounded, index}, release, c10::Device(c10::kCUDA, index)};
}

extern "C" void stand_in_initialize(int64_t memory_bytes) {
  capacity_bytes = memory_bytes;
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

// These two return CUDA's error codes.
extern "C" int stand_in_host_register(const char* data, size_t bytes) {
  if (!bytes) return 1;
  std::lock_guard lock(PinnedMemory::mutex);
  auto next = PinnedMemory::starts.upper_bound(data);
  if (next != PinnedMemory::starts.end() && next->second < data + bytes) return 712;
  PinnedMemory::starts[data + bytes] = data;
  return 0;
}

extern "C" int stand_in_host_unregister(const char* data) {
  std::lock_guard lock(PinnedMemory::mutex);
  auto block = PinnedMemory::starts.upper_bound(data);
  if (block == PinnedMemory::starts.end() || block->second != data) return 713;
  PinnedMemory::starts.erase(block);
  return 0;
}

TORCH_LIBRARY_FRAGMENT(stand_in, library) {
  library.def("resize_storage", [](int64_t address, int64_t bytes) {
    auto* storage = reinterpret_cast<c10::StorageImpl*>(address);
    c10::DeviceGuard device(storage->device());
    c10::DataPtr data = device_allocator()->allocate(bytes);
    std::memcpy(data.get(), storage->data(), std::min<size_t>(bytes, storage->nbytes()));
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(bytes);
  });
}

}  // namespace stand_in
