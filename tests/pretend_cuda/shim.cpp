// A CUDA backend for a CPU build of torch. Its memory is the host's, and its kernels are the CPU's.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

namespace {

using namespace at;

const Device kGpu(kCUDA, 0);
const DispatchKeySet kCpuKeys(DispatchKey::CPU), kCudaKeys(DispatchKey::CUDA);

// Memory

// Every byte is 0xff, which reads as NaN or -1, so that a use of unwritten memory shows.
void* allocate_rubbish(size_t bytes) {
  constexpr size_t alignment = 64;
  void* data = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
  return std::memset(data, 0xff, bytes);
}

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = allocate_rubbish(bytes);
    return {data, data, std::free, kGpu};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} device_allocator;

struct PinnedAllocator : DeviceAllocator {
  static inline std::mutex mutex;
  static inline std::set<const void*> blocks;

  DataPtr allocate(size_t bytes) override {
    void* data = allocate_rubbish(bytes);
    std::lock_guard lock(mutex);
    blocks.insert(data);
    return {data, data, release, Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    std::free(data);
  }
  static bool owns(const void* data) {
    std::lock_guard lock(mutex);
    return blocks.contains(data);
  }
} pinned_allocator;

void reallocate(StorageImpl& storage, size_t bytes) {
  DataPtr data = device_allocator.allocate(bytes);
  std::memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

// A CPU tensor over the same memory, which it keeps alive.
Tensor host_alias(const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr data(owner->mutable_data(), owner, release, Device(kCPU));
  Storage storage({}, owner->nbytes(), std::move(data), GetAllocator(kCPU), /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<TensorImpl>(std::move(storage), kCpuKeys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Host syncs

using SyncListener = void (*)(const char* kind);
SyncListener sync_listener = nullptr;

// Non-blocking copies to the host, whose values arrive when the host next waits.
struct Download {
  Tensor destination, values;
};
std::vector<Download> downloads;
std::mutex downloads_mutex;

void finish_downloads() {
  std::lock_guard lock(downloads_mutex);
  for (auto& [destination, values] : downloads) destination.copy_(values);
  downloads.clear();
}

void host_sync(const char* kind) {
  finish_downloads();
  if (sync_listener) sync_listener(kind);
}

// The device, which has one stream. Work on it is done at once.

struct GuardImpl : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  static Stream only_stream() { return Stream(Stream::DEFAULT, kGpu); }

  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device) const override { return kGpu; }
  Stream getStream(Device) const noexcept override { return only_stream(); }
  Stream getDefaultStream(Device) const override { return only_stream(); }
  Stream getNewStream(Device, int) const override { return only_stream(); }
  Stream exchangeStream(Stream) const noexcept override { return only_stream(); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override {
    finish_downloads();
    return true;
  }
  void synchronizeEvent(void*) const override { host_sync("synchronize"); }
  void synchronizeStream(const Stream&) const override { host_sync("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { host_sync("synchronize"); }
};

struct Hooks : CUDAHooksInterface {
  explicit Hooks(CUDAHooksArgs) {}

  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

// The operators that allocate or cross devices

Tensor device_empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                    std::optional<Device>, std::optional<bool>,
                    std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(
      sizes, &device_allocator, kCudaKeys, c10::dtype_or_default(dtype), format);
}

Tensor device_empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                            std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, kCudaKeys, c10::dtype_or_default(dtype));
}

const Tensor& device_resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  size_t bytes = at::detail::computeStorageNbytesContiguous(
      sizes, tensor.itemsize(), tensor.storage_offset());
  if (bytes > storage.nbytes()) reallocate(storage, bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

// Between host and device, only a non-blocking copy with pinned memory spares the host a wait.
Tensor& device_copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() != from.is_cuda() && to.numel() > 0) {
    const Tensor& on_host = to.is_cuda() ? from : to;
    if (!non_blocking || !on_host.is_pinned()) {
      host_sync(to.is_cuda() ? "copy to device" : "copy to host");
    } else if (from.is_cuda()) {
      std::lock_guard lock(downloads_mutex);
      downloads.push_back({host_alias(to), host_alias(from).clone()});
      return to;
    }
  }
  host_alias(to).copy_(host_alias(from));
  return to;
}

// Every other operator

// Moves one call's arguments to the host, and its results back to the device.
class HostCall {
 public:
  bool has_host_tensor = false, has_mask = false, reads_indices = false;

  IValue lower(const IValue& value, bool is_written) {
    if (value.isDevice()) return Device(kCPU);
    if (value.isList()) return map(value, [&](const IValue& v) { return lower(v, is_written); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (!tensor.is_cuda()) {  // CUDA's kernels may read a host scalar.
      has_host_tensor |= tensor.dim() > 0 || is_written;
      return value;
    }
    has_mask |= reads_indices && tensor.scalar_type() == kBool;
    arguments_.emplace_back(tensor, host_alias(tensor));
    return arguments_.back().second;
  }

  // A kernel that resizes an `out` argument has moved its alias to new memory.
  void follow_resizes() {
    for (auto& [tensor, alias] : arguments_) {
      if (alias.sizes() == tensor.sizes()) continue;
      Tensor values = alias.clone();
      host_alias(device_resize(tensor, values.sizes(), {})).copy_(values);
    }
  }

  IValue lift(const IValue& value) {
    if (value.isList()) return map(value, [&](const IValue& v) { return lift(v); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (auto& [tensor, alias] : arguments_) {
      if (alias.is_same(result)) return tensor;
    }
    Tensor lifted = result.is_non_overlapping_and_dense()
        ? result.new_empty_strided(result.sizes(), result.strides(), kGpu)
        : result.new_empty(result.sizes(), kGpu);
    host_alias(lifted).copy_(result);
    return lifted;
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> arguments_;  // Each device tensor, and its alias.

  template <typename Function>
  static IValue map(const IValue& list, Function function) {
    c10::impl::GenericList mapped(list.toList().elementType());
    for (const IValue& element : list.toListRef()) mapped.push_back(function(element));
    return mapped;
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  HostCall call;
  auto slot = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::AliasInfo* alias = argument.alias_info();
    TORCH_CHECK(!alias || alias->isWrite(), name, " makes a view, so shim.cpp must register it");
    call.reads_indices = argument.name() == "indices";
    *slot = call.lower(*slot, /*is_written=*/alias != nullptr);
    ++slot;
  }

  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    // Indices may come from the host, and a mask has to be counted.
    if (call.has_host_tensor) host_sync("copy to device");
    if (call.has_mask) host_sync("read a shape");
  } else {
    TORCH_CHECK(!call.has_host_tensor, "Expected all tensors to be on the same device, in ", name);
    if (op.hasTag(Tag::data_dependent_output)) host_sync("read a value");
    if (op.hasTag(Tag::dynamic_output_shape)) host_sync("read a shape");
  }

  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(kCpuKeys, stack);
  call.follow_resizes();
  for (slot = stack->end() - schema.returns().size(); slot != stack->end(); ++slot) {
    *slot = call.lift(*slot);
  }
}

// DDP reads an all-reduce's result from its future, which must therefore hold device tensors.
struct DeviceWork : c10d::Work {
  c10::intrusive_ptr<c10d::Work> on_host;
  IValue tensors;

  DeviceWork(c10::intrusive_ptr<c10d::Work> on_host, IValue tensors)
      : on_host(on_host), tensors(tensors) {}

  bool isCompleted() override { return on_host->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override { return on_host->wait(timeout); }
  c10::intrusive_ptr<ivalue::Future> getFuture() override {
    auto result = [tensors = tensors](ivalue::Future& done) {
      done.value();  // This throws if the all-reduce failed.
      return tensors;
    };
    return on_host->getFuture()->then(result, ListType::ofTensors());
  }
};

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack);
  if (op.schema().name() == "c10d::allreduce_") {
    IValue &tensors = stack->end()[-2], &work = stack->back();
    work = c10::intrusive_ptr<c10d::Work>(
        c10::make_intrusive<DeviceWork>(work.toCustomClass<c10d::Work>(), tensors));
  }
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, GuardImpl);

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks)
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  SetAllocator(kCUDA, &device_allocator);
  library.impl("empty.memory_format", device_empty);
  library.impl("empty_strided", device_empty_strided);
  library.impl("resize_", device_resize);
  library.impl("copy_", device_copy);
  library.impl("record_stream", [](Tensor&, Stream) {});
  // Views touch no values, so torch's own kernels serve any device.
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("unfold", native::unfold);
  library.impl("view", native::view);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("view_as_real", native::view_as_real);
}

// What device.py calls

extern "C" void set_sync_listener(SyncListener listener) { sync_listener = listener; }

extern "C" void resize_storage(StorageImpl* storage, size_t bytes) { reallocate(*storage, bytes); }

// torch has CUDA kernels for its collectives, which would hand Gloo a device tensor.
extern "C" void run_collective_on_host(const char* name) {
  static auto library = MAKE_TORCH_LIBRARY_IMPL(c10d, CUDA);
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}
