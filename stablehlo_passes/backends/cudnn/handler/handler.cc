// Runs a cuDNN execution plan over the buffers of an XLA custom call.
//
// Python makes the plan the first time that a device sees a call's signature (plans.py). After
// that, no Python runs. Only jaxlib's headers are needed to build this file.

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// Mirrors plans.Plan, which owns everything that it points to.
struct Plan {
  void* handle;
  void* descriptor;
  int64_t workspace_bytes;
  int64_t tensor_count;
  const int64_t* ids;
  const int64_t* buffers;  // An index into the operands and then the results, or -1 for a scalar.
  void* const* scalars;
  const char* error;  // If set, nothing else is.
};

using MakePlan = void (*)(int32_t device, const char* signature, Plan* plan);
MakePlan make_plan;

// Enumerators of cudnn_graph.h.
enum : int {
  CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR = 16,
  CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS = 1000,
  CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS = 1001,
  CUDNN_ATTR_VARIANT_PACK_WORKSPACE = 1003,
  CUDNN_TYPE_INT64 = 3,
  CUDNN_TYPE_VOID_PTR = 6,
};

// Construct this only once a plan exists, which shows that the library is loaded.
struct Cudnn {
  void* library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);

  template <typename Signature>
  Signature* Find(const char* name) {
    return reinterpret_cast<Signature*>(dlsym(library, name));
  }

#define FUNCTION(name, ...) std::add_pointer_t<__VA_ARGS__> name = Find<__VA_ARGS__>("cudnn" #name)
  FUNCTION(SetStream, int(void*, void*));
  FUNCTION(BackendCreateDescriptor, int(int, void**));
  FUNCTION(BackendDestroyDescriptor, int(void*));
  FUNCTION(BackendSetAttribute, int(void*, int, int, int64_t, const void*));
  FUNCTION(BackendFinalize, int(void*));
  FUNCTION(BackendExecute, int(void*, void*, void*));
  FUNCTION(GetErrorString, const char*(int));
  FUNCTION(GetLastErrorString, void(char*, size_t));
#undef FUNCTION
};

// A device's plans share one cuDNN handle, which only one thread may use at a time.
struct Device {
  std::mutex mutex;
  std::unordered_map<std::string, Plan> plans;
};

Device& DeviceAt(int32_t ordinal) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int32_t, Device>;  // XLA's threads outlive destructors.
  std::lock_guard lock(mutex);
  return devices[ordinal];
}

// Gives cuDNN's reason if it fails, and otherwise nothing.
std::string Launch(const Plan& plan, void* stream, void* const* pointers, void* workspace) {
  static const Cudnn cudnn;
  void* pack = nullptr;
  int status = cudnn.BackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack);
  std::unique_ptr<void, int (*)(void*)> owner(pack, cudnn.BackendDestroyDescriptor);
  auto set = [&](int attribute, int type, int64_t count, const void* values) {
    if (!status) status = cudnn.BackendSetAttribute(pack, attribute, type, count, values);
  };
  set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, plan.tensor_count, plan.ids);
  set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, plan.tensor_count, pointers);
  set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
  if (!status) status = cudnn.BackendFinalize(pack);
  if (!status) status = cudnn.SetStream(plan.handle, stream);
  if (!status) status = cudnn.BackendExecute(plan.handle, plan.descriptor, pack);
  if (!status) return "";
  char detail[1024] = "";
  cudnn.GetLastErrorString(detail, sizeof detail);
  return std::string(cudnn.GetErrorString(status)) + ": " + detail;
}

// Appends a line such as "operand 11 8,32," for XLA's type 11 and the shape 8x32.
void Describe(std::string& signature, const char* role, const ffi::AnyBuffer& buffer) {
  signature += '\n' + (role + std::to_string(static_cast<int>(buffer.element_type()))) + ' ';
  for (int64_t size : buffer.dimensions()) signature += std::to_string(size) + ',';
}

ffi::Error Run(const char* target, void* stream, int32_t ordinal, ffi::ScratchAllocator& scratch,
               ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t version,
               std::string_view activation, float epsilon) {
  auto fail = [&](const std::string& reason) {
    return ffi::Error::Internal(std::string(target) + " failed: " + reason);
  };

  uint32_t epsilon_bits;
  std::memcpy(&epsilon_bits, &epsilon, sizeof epsilon);
  std::string signature = std::string(target) + ' ' + std::to_string(version) + ' ' +
                          std::to_string(epsilon_bits) + ' ' + std::string(activation);
  std::vector<void*> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return fail(buffer.error().message());
    Describe(signature, "operand ", *buffer);
    buffers.push_back(buffer->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return fail(buffer.error().message());
    Describe(signature, "result ", **buffer);
    buffers.push_back((*buffer)->untyped_data());
  }

  Device& device = DeviceAt(ordinal);
  std::lock_guard lock(device.mutex);
  auto found = device.plans.find(signature);
  if (found == device.plans.end()) {
    Plan made{};
    make_plan(ordinal, signature.c_str(), &made);
    if (!made.descriptor) return fail(made.error ? made.error : "planning was interrupted");
    found = device.plans.emplace(signature, made).first;
  }
  const Plan& plan = found->second;

  std::vector<void*> pointers(plan.tensor_count);
  for (int64_t i = 0; i < plan.tensor_count; ++i) {
    pointers[i] = plan.buffers[i] < 0 ? plan.scalars[i] : buffers[plan.buffers[i]];
  }
  void* workspace = nullptr;
  if (plan.workspace_bytes) {
    workspace = scratch.Allocate(plan.workspace_bytes, /*alignment=*/16).value_or(nullptr);
    if (!workspace) return fail("no memory is left for cuDNN's workspace");
  }
  std::string reason = Launch(plan, stream, pointers.data(), workspace);
  return reason.empty() ? ffi::Error::Success() : fail(reason);
}

template <const char* target>
ffi::Error Handle(void* stream, int32_t ordinal, ffi::ScratchAllocator scratch,
                  ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary config) {
  auto version = config.get<int64_t>("version");
  auto activation = config.get<std::string_view>("activation");
  auto epsilon = config.get<float>("epsilon");
  bool needs_epsilon = std::string_view(target).find("training") != std::string_view::npos;
  if (!version || !activation || (needs_epsilon && !epsilon)) {
    return ffi::Error::InvalidArgument(std::string(target) + " lacks an attribute");
  }
  return Run(target, stream, ordinal, scratch, operands, results, *version, *activation,
             epsilon ? *epsilon : 0);
}

}  // namespace

#define DEFINE_TARGET(name)                                              \
  static constexpr char name##_target[] = "stablehlo_passes." #name;     \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, Handle<name##_target>,             \
                                ffi::Ffi::Bind()                         \
                                    .Ctx<ffi::PlatformStream<void*>>()   \
                                    .Ctx<ffi::DeviceOrdinal>()           \
                                    .Ctx<ffi::ScratchAllocator>()        \
                                    .RemainingArgs()                     \
                                    .RemainingRets()                     \
                                    .Attrs())

DEFINE_TARGET(cudnn_batch_norm_inference);
DEFINE_TARGET(cudnn_batch_norm_training);
DEFINE_TARGET(cudnn_batch_norm_grad);

extern "C" void set_plan_maker(MakePlan maker) { make_plan = maker; }
