// A device named by torch as PrivateUse1, in host memory. torch treats its tensors as it does an accelerator's.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <cstring>

namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;
constexpr auto kType = c10::DeviceType::PrivateUse1;

thread_local c10::DeviceIndex current = 0;
pybind11::handle rule;  // called with each op's name, overload and arguments; it raises to refuse the op

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device next) const override { return {kType, std::exchange(current, next.index())}; }
  c10::Device getDevice() const override { return {kType, current}; }
  void setDevice(c10::Device next) const override { current = next.index(); }
  void uncheckedSetDevice(c10::Device next) const noexcept override { current = next.index(); }
  c10::Stream getStream(c10::Device place) const override { return c10::Stream(c10::Stream::DEFAULT, place); }
  c10::Stream getDefaultStream(c10::Device place) const override { return getStream(place); }
  c10::Stream getNewStream(c10::Device place, int) const override { return getStream(place); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 4; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (bytes) std::memset(data, 0xFF, bytes);  // NaN, in every float type
    return {data, data, c10::free_cpu, {kType, current}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} allocator;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto fresh = allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  TORCH_CHECK(x.numel() == 0 || x.storage().nbytes() > 0, "this tensor's memory has been freed");
  return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), [x](void*) {}, at::TensorOptions(x.dtype()));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> place, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(dtype != at::kDouble, "an NPU has no float64");
  c10::DeviceGuard guard(place && place->has_index() ? *place : c10::Device(kType, current));
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

void fit_storage(const Tensor& x) {
  auto bytes = at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize(), x.storage_offset());
  if (x.numel() && bytes > x.storage().nbytes()) resize_storage(x.storage(), bytes);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout> layout, std::optional<c10::Device> place, std::optional<bool> pin) {
  auto x = empty({0}, dtype, layout, place, pin, std::nullopt);
  x.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  fit_storage(x);
  return x;
}

const Tensor& resize_(const Tensor& x, c10::IntArrayRef size, std::optional<c10::MemoryFormat>) {
  if (x.sizes() != size) {
    x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    fit_storage(x);
  }
  return x;
}

Tensor& set_strided_(Tensor& x, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  auto* impl = x.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return x;
}

Tensor& set_(Tensor& x, c10::Storage storage) {
  int64_t length = storage.nbytes() / x.itemsize();
  return set_strided_(x, std::move(storage), 0, {length}, {1});
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.is_cpu() ? to.resize_(from.sizes()) : resize_(to, from.sizes(), std::nullopt), false);
}

void check_devices(const c10::OperatorHandle& op, const c10::IValue& value, std::optional<c10::Device>& seen) {
  if (value.isList()) {
    for (const auto& part : value.toListRef()) check_devices(op, part, seen);
  } else if (value.isTensor() && value.toTensor().defined()) {
    const auto& x = value.toTensor();
    if (x.is_cpu() && x.dim() == 0) return;
    TORCH_CHECK(seen.value_or(x.device()) == x.device(), op.operator_name(), " has tensors on ", *seen, " and on ",
                x.device());
    seen = x.device();
  }
}

void apply_rule(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  pybind11::gil_scoped_acquire lock;
  pybind11::dict arguments;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& name = op.schema().arguments()[i].name();
    const auto& value = values[i];
    if (value.isTensor()) arguments[name.c_str()] = value.toTensor();
    if (value.isString()) arguments[name.c_str()] = value.toStringRef();
    if (value.isInt() && name == "dtype") arguments[name.c_str()] = value.toScalarType();
    if (value.isInt() && name != "dtype") arguments[name.c_str()] = value.toInt();
  }
  rule(op.schema().name(), op.schema().overload_name(), arguments);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> seen;
  bool may_mix = op.schema().name() == "aten::index" || op.schema().name() == "aten::_index_put_impl_";
  for (const auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!(may_mix && value.isList())) check_devices(op, value, seen);
  }
  apply_rule(op, torch::jit::last(stack, op.schema().arguments().size()));
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage", set_);
  library.impl("set_.source_Storage_storage_offset", set_strided_);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("is_set_to", at::native::is_set_to);
  // torch would make these of other ops, but an NPU has a kernel for each, whose dtypes the rule must see.
  for (const char* name : {"constant_pad_nd", "floor_divide"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

// gloo, for this device's tensors alone, and within HCCL's limits.
class Hccl : public c10d::Backend {
 public:
  explicit Hccl(c10::intrusive_ptr<c10d::Backend> gloo) : Backend(gloo->getRank(), gloo->getSize()), gloo_(gloo) {}
  const std::string getBackendName() const override { return "hccl"; }

  Work broadcast(Tensors& x, const c10d::BroadcastOptions& options) override {
    auto own = wire(x);
    return gloo_->broadcast(own, options);
  }
  Work allreduce(Tensors& x, const c10d::AllreduceOptions& options) override {
    auto own = wire(x);
    check(options.reduceOp);
    return gloo_->allreduce(own, options);
  }
  Work allgather(std::vector<Tensors>& out, Tensors& x, const c10d::AllgatherOptions& options) override {
    auto own = wire(x);
    std::vector<Tensors> all{wire(out[0])};
    return gloo_->allgather(all, own, options);
  }
  Work gather(std::vector<Tensors>& out, Tensors& x, const c10d::GatherOptions& options) override {
    auto own = wire(x);
    std::vector<Tensors> all;
    for (auto& each : out) all.push_back(wire(each));
    return gloo_->gather(all, own, options);
  }
  Work _allgather_base(Tensor& out, Tensor& x, const c10d::AllgatherOptions& options) override {
    auto both = wire({out, x});
    return gloo_->_allgather_base(both[0], both[1], options);
  }
  Work allgather_into_tensor_coalesced(Tensors& out, Tensors& x, const c10d::AllgatherOptions& options) override {
    auto all = wire(out), own = wire(x);
    return gloo_->allgather_into_tensor_coalesced(all, own, options);
  }
  Work _reduce_scatter_base(Tensor& out, Tensor& x, const c10d::ReduceScatterOptions& options) override {
    auto both = wire({out, x});
    check(options.reduceOp);
    return gloo_->_reduce_scatter_base(both[0], both[1], options);
  }
  Work reduce_scatter_tensor_coalesced(Tensors& out, Tensors& x, const c10d::ReduceScatterOptions& options) override {
    auto share = wire(out), own = wire(x);
    check(options.reduceOp);
    return gloo_->reduce_scatter_tensor_coalesced(share, own, options);
  }
  Work alltoall_base(Tensor& out, Tensor& x, std::vector<int64_t>& arriving, std::vector<int64_t>& sent,
                     const c10d::AllToAllOptions& options) override {
    auto both = wire({out, x});
    return gloo_->alltoall_base(both[0], both[1], arriving, sent, options);
  }
  Work send(Tensors& x, int peer, int) override {
    auto own = wire(x);
    return gloo_->send(own, peer, 0);
  }
  Work recv(Tensors& x, int peer, int) override {
    auto own = wire(x);
    return gloo_->recv(own, peer, 0);
  }
  Work barrier(const c10d::BarrierOptions& options) override { return gloo_->barrier(options); }

 private:
  static void check(const c10d::ReduceOp& op) {
    using Op = c10d::ReduceOp;
    TORCH_CHECK(op == Op::SUM || op == Op::MAX || op == Op::MIN, "HCCL lacks this reduction");
  }
  Tensors wire(const Tensors& tensors) {
    if (!is_connected_.exchange(true)) gloo_->barrier()->wait();  // the first use holds the host until all have come
    Tensors views;
    for (const auto& x : tensors) {
      TORCH_CHECK(x.device() == c10::Device(kType, current), "HCCL was given a tensor on ", x.device());
      TORCH_CHECK(x.is_contiguous() && x.scalar_type() != at::kBool, "HCCL takes contiguous numbers");
      views.push_back(on_host(x));
    }
    return views;
  }
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::atomic<bool> is_connected_{false};
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  module.def("current_device", [] { return int(current); });
  module.def("set_device", [](int index) { current = index; });
  module.def("set_rule", [](pybind11::function function) { rule = function.release(); });
  module.def("hccl", [](c10::intrusive_ptr<c10d::Backend> gloo) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<Hccl>(gloo);
  });
}
