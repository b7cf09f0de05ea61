// Describes the operators to ONNX Runtime. RegisterCustomOps is the library's one symbol.
#include <map>
#include <mutex>

#include "kernel.hpp"

namespace dyt::onnx {
namespace {

constexpr int kDomainVersion = 1;

// Each output has the shape of x.
void infer_shapes(const OrtApi& api, OrtShapeInferContext* context, std::size_t outputs) {
  OrtTensorTypeAndShapeInfo* x = nullptr;  // the context owns it
  check(api, api.ShapeInferContext_GetInputTypeShape(context, 0, &x));
  Sizes sizes;
  read_sizes(api, x, sizes);
  // An unknown rank arrives as 0, and a size with no value or name would go back as -1.
  if (sizes.empty()) return;
  std::vector<const char*> names(sizes.size());
  check(api, api.GetSymbolicDimensions(x, names.data(), names.size()));
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] < 0 && *names[axis] == '\0') return;
  }
  for (std::size_t index = 0; index < outputs; ++index) {
    check(api, api.ShapeInferContext_SetOutputTypeShape(context, index, x));
  }
}

// An output may reuse the memory of an input that nothing else reads: y that of x, or with a
// residual, sum that of x and y that of the residual.
template <bool kAdds>
std::size_t reusable(int** inputs, int** outputs) {
  static int from[] = {kX, kResidual};
  static int to[] = {kAdds ? 1 : 0, 0};
  *inputs = from;
  *outputs = to;
  return kAdds ? 2 : 1;
}

class Operator : public OrtCustomOp {
 public:
  Operator(const OrtApi& api, const Signature& signature)
      : OrtCustomOp{}, api_(api), signature_(signature) {
    version = DYT_ORT_API_VERSION;
    describe();
    InferOutputShapeFn = [](Self op, OrtShapeInferContext* context) {
      const OrtApi& api = of(op).api_;
      return guarded(api, [&] { infer_shapes(api, context, of(op).signature_.outputs); });
    };
    CreateKernelV2 = [](Self op, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
      const OrtApi& api = of(op).api_;
      return guarded(api, [&] { *kernel = new Kernel(api, info, of(op).signature_); });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const auto* kernel = static_cast<const Kernel*>(state);
      return guarded(kernel->api(), [&] { kernel->compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

 private:
  using Self = const OrtCustomOp*;
  static const Operator& of(Self op) { return *static_cast<const Operator*>(op); }

  void describe() {
    GetName = [](Self op) { return of(op).signature_.name; };
    GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
    GetStartVersion = GetEndVersion = [](Self) { return kDomainVersion; };
    GetInputTypeCount = [](Self op) { return of(op).signature_.inputs; };
    GetOutputTypeCount = [](Self op) { return of(op).signature_.outputs; };
    GetInputType =
        GetOutputType = [](Self, std::size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
    GetInputCharacteristic =
        GetOutputCharacteristic = [](Self, std::size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetMayInplace = signature_.adds() ? reusable<true> : reusable<false>;
    ReleaseMayInplace = [](int*, int*) {};
    GetInputMemoryType = [](Self, std::size_t) { return OrtMemTypeDefault; };
  }

  const OrtApi& api_;
  const Signature& signature_;
};

// It must outlive every session, and at exit the runtime may be gone: so it is never released.
struct Domain {
  Operator operators[2];
  OrtCustomOpDomain* handle = nullptr;

  explicit Domain(const OrtApi& api) : operators{{api, kDyT}, {api, kAddDyT}} {
    check(api, api.CreateCustomOpDomain("dyt", &handle));
    for (const Operator& op : operators) check(api, api.CustomOpDomain_Add(handle, &op));
  }
};

// A process may hold more than one runtime.
OrtCustomOpDomain* domain_for(const OrtApi& api) {
  static std::mutex mutex;
  static auto* domains = new std::map<const OrtApi*, Domain>;
  const std::scoped_lock lock(mutex);
  return domains->try_emplace(&api, api).first->second.handle;
}

}  // namespace
}  // namespace dyt::onnx

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace dyt::onnx;
  const OrtApi* served = base->GetApi(DYT_ORT_API_VERSION);
  const OrtApi& api = served != nullptr ? *served : *base->GetApi(1);
  return guarded(api, [&] {
    if (served == nullptr) {
      throw std::runtime_error("dyt's operators need ONNX Runtime 1." +
                               std::to_string(DYT_ORT_API_VERSION) + " or newer, but this is " +
                               base->GetVersionString());
    }
    // A session refuses options that hold the domain twice, and they cannot be asked for it.
    const char* mark = "dyt.registered";
    int is_registered = 0;
    check(api, api.HasSessionConfigEntry(options, mark, &is_registered));
    if (is_registered != 0) return;
    check(api, api.AddCustomOpDomain(options, domain_for(api)));
    check(api, api.AddSessionConfigEntry(options, mark, "1"));
  });
}
