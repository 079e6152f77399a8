// The handle of a collective. It is C++ because DDP's reducer keeps it without any Python object.
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device.h"

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace stand_in {
namespace {

class Work : public c10d::Work {
 public:
  explicit Work(std::vector<at::Tensor> results) : results_(std::move(results)) {}

  void end(const std::optional<std::string>& error) {
    if (!error) return finish();
    finish(std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, *error)));
  }

  bool wait(std::chrono::milliseconds timeout) override {
    // The thread that does the work is Python's.
    std::unique_ptr<void, void (*)(void*)> without_gil(PyGILState_Check() ? PyEval_SaveThread() : nullptr,
                                                       PyEval_RestoreThread);
    return c10d::Work::wait(timeout);
  }

  std::vector<at::Tensor> result() override { return results_; }

  // NCCL's future is complete at once, so its callbacks run in the caller and may start further collectives.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    std::vector<c10::Device> devices;
    if (!results_.empty()) devices.push_back(results_[0].device());
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(results_);
    return future;
  }

 private:
  std::vector<at::Tensor> results_;
};

using Handle = c10::intrusive_ptr<c10d::Work>;

}  // namespace

TORCH_LIBRARY_FRAGMENT(stand_in, library) {
  library.def("begin_work(Tensor[] results) -> __torch__.torch.classes.c10d.Work",
              [](std::vector<at::Tensor> results) -> Handle {
                return c10::make_intrusive<Work>(std::move(results));
              });
  library.def(
      "end_work(__torch__.torch.classes.c10d.Work work, str? error) -> ()",
      [](const Handle& work, std::optional<std::string> error) { static_cast<Work&>(*work).end(error); });
  library.def("premul_factor(__torch__.torch.classes.c10d.ReduceOp op) -> float",
              [](const c10::intrusive_ptr<c10d::ReduceOp>& op) {
                return static_cast<c10d::NCCLPreMulSumSupplement&>(*op->supplement_).double_factor;
              });
}

}  // namespace stand_in
