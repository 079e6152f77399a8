// As on CUDA, a generator's state is a seed and an offset, and its numbers are not the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "device.h"

namespace stand_in {
namespace {

struct DeviceGenerator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit DeviceGenerator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(c10::kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    std::memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->state = state;
    return copy;
  }
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) { return at::make_generator<DeviceGenerator>(index); }

const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex each = 0; each < kMaxDevices; ++each) all->push_back(new_generator(each));
    return all;
  }();
  return generators.at(index);
}

at::Generator draw(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  auto* source = generator.get<DeviceGenerator>();
  std::lock_guard lock(source->mutex_);
  auto& [seed, offset] = source->state;
  offset += 4;
  // The CPU's generator reads only the low half of its seed, so every bit has to reach it.
  uint64_t mixed = (seed ^ seed >> 32) * 0x9E3779B97F4A7C15 + offset * 0xC2B2AE3D27D4EB4F;
  return at::detail::createCPUGenerator(mixed ^ mixed >> 32);
}

}  // namespace stand_in
