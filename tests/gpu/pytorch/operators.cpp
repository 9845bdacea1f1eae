/* PyTorch's operators for the simulated GPU. Each runs the CPU's kernel on device memory, in its stream's turn. */
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "tests/gpu/sim/framework.h"

using namespace c10;
using at::Tensor;

namespace {

using Names = std::set<std::string_view>;
/* As on CUDA, these take tensors in host memory beside those on the device. */
const Names TAKE_BOTH = {"aten::copy_", "aten::index", "aten::_index_put_impl_", "aten::_ctc_loss"};
/* These use no values. */
const Names LAYOUT = {"aten::empty", "aten::empty_strided", "aten::set_", "aten::is_set_to"};

/* While it lives, the host may touch device memory. */
struct Turn {
    Turn() {
        sim_operation_begin();
    }
    ~Turn() {
        sim_operation_end();
    }
};

void note_use(const Tensor &tensor, bool writes, const char *name) {
    if (!tensor.numel())
        return;
    int64_t last = tensor.storage_offset();
    for (int64_t dim = 0; dim < tensor.dim(); dim++)
        last += (tensor.size(dim) - 1) * tensor.stride(dim);
    size_t start = tensor.storage_offset() * tensor.itemsize();
    sim_operation_uses((const char *)tensor.storage().data() + start, (last + 1) * tensor.itemsize() - start, writes,
                       name);
}

void take_layout(const Tensor &tensor, const Storage &storage, const Tensor &from) {
    TensorImpl *impl = tensor.unsafeGetTensorImpl();
    if (!tensor.storage().is_alias_of(storage))
        impl->set_storage_keep_dtype(storage);
    if (tensor.sizes() != from.sizes() || tensor.strides() != from.strides() ||
        tensor.storage_offset() != from.storage_offset())
        impl->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

/* A view has the keys of its base, which say whether that was made for inference. */
Tensor same_on(const Storage &storage, DispatchKey key, const Tensor &like, const Tensor *base = nullptr) {
    Tensor made(base ? make_intrusive<TensorImpl>(TensorImpl::VIEW, Storage(storage), base->key_set(), like.dtype())
                     : make_intrusive<TensorImpl>(Storage(storage), DispatchKeySet(key), like.dtype()));
    take_layout(made, storage, like);
    made.unsafeGetTensorImpl()->_set_conj(like.is_conj());
    made.unsafeGetTensorImpl()->_set_neg(like.is_neg());
    return made;
}

/* One call. Its tensors and storages on the device have twins on the CPU, with the same memory. */
class Twins {
  public:
    Twins(const char *name, bool uses_values) : name(name), uses_values(uses_values) {
    }

    IValue to_host(const IValue &value, bool writes) {
        if (value.isDevice() && value.toDevice().is_cuda())
            return meet(value.toDevice()), Device(kCPU);
        if (value.isStorage() && value.toStorage().device().is_cuda())
            return to_host(value.toStorage());
        return map(value, [&](const Tensor &tensor) { return to_host(tensor, writes); });
    }

    /* Before the kernel. */
    void note_uses() const {
        TORCH_CHECK(!has_host_operand || TAKE_BOTH.count(name), "Expected all tensors to be on the same device, but ",
                    name, " found ", *device, " and cpu");
        for (const Pair &pair : tensors)
            if (uses_values)
                note_use(pair.on_device, pair.is_written, name);
    }

    /* After it. It may have resized its outputs, or given them other storages. */
    void take_changes() {
        for (const Pair &pair : tensors)
            if (pair.is_written)
                take_layout(pair.on_device, to_device(pair.on_host.storage()), pair.on_host);
    }

    IValue to_device(const IValue &value) {
        return map(value, [&](const Tensor &tensor) { return to_device(tensor); });
    }

    std::optional<Device> device;
    std::vector<Tensor> host_outputs;

  private:
    struct Pair {
        Tensor on_device, on_host;
        bool is_written;
    };

    template <typename Function> static IValue map(const IValue &value, Function function) {
        if (value.isTensor())
            return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
        if (!value.isTensorList() && !value.isOptionalTensorList())
            return value;
        impl::GenericList mapped(value.toList().elementType());
        for (const IValue &item : value.toListRef())
            mapped.push_back(map(item, function));
        return mapped;
    }

    void meet(Device other) {
        other = other.has_index() ? other : Device(kCUDA, (DeviceIndex)sim_device());
        TORCH_CHECK(!device || device == other || TAKE_BOTH.count(name),
                    "Expected all tensors to be on the same device, but ", name, " found ", *device, " and ", other);
        device = other;
    }

    Storage to_host(const Storage &storage) {
        meet(storage.device());
        for (auto &[on_device, on_host] : storages)
            if (on_device.is_alias_of(storage))
                return on_host;
        Storage twin(Storage::use_byte_size_t(), storage.nbytes(), DataPtr((void *)storage.data(), Device(kCPU)),
                     GetCPUAllocator(), storage.resizable());
        return storages.emplace_back(storage, twin).second;
    }

    Tensor to_host(const Tensor &tensor, bool writes) {
        if (!tensor.is_cuda()) {
            has_host_operand |= tensor.dim() > 0 || writes;
            if (writes)
                host_outputs.push_back(tensor);
            return tensor;
        }
        for (Pair &pair : tensors)
            if (pair.on_device.is_same(tensor))
                return pair.is_written |= writes, pair.on_host;
        tensors.push_back({tensor, same_on(to_host(tensor.storage()), DispatchKey::CPU, tensor), writes});
        return tensors.back().on_host;
    }

    Storage to_device(const Storage &twin) {
        auto known =
            std::find_if(storages.begin(), storages.end(), [&](auto &its) { return its.second.is_alias_of(twin); });
        if (known != storages.end() && known->first.data() == twin.data())
            return known->first;
        DeviceGuard guard(*device);
        Allocator *allocator = GetAllocator(kCUDA);
        DataPtr memory = allocator->allocate(twin.nbytes());
        /* A new tensor without values keeps what its block last held. */
        if (uses_values || known != storages.end()) {
            Turn turn;
            sim_operation_uses(memory.get(), twin.nbytes(), true, name);
            std::copy_n((const char *)twin.data(), twin.nbytes(), (char *)memory.get());
        }
        Storage storage =
            known != storages.end() ? known->first : storages.emplace_back(Storage::create_legacy(*device), twin).first;
        twin.set_data_ptr_noswap(DataPtr(memory.get(), Device(kCPU)));
        storage.set_data_ptr_noswap(std::move(memory));
        storage.set_nbytes(twin.nbytes());
        return storage;
    }

    Tensor to_device(const Tensor &tensor) {
        for (const Pair &pair : tensors)
            if (pair.on_host.is_same(tensor))
                return pair.on_device;
        for (const Tensor &output : host_outputs)
            if (output.is_same(tensor))
                return tensor;
        TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == kStrided, "the simulated GPU has no sparse tensors");
        bool is_view = !tensors.empty() && tensor.is_alias_of(tensors[0].on_host);
        return same_on(to_device(tensor.storage()), DispatchKey::CUDA, tensor,
                       is_view ? &tensors[0].on_device : nullptr);
    }

    const char *name;
    bool uses_values, has_host_operand = false;
    std::vector<Pair> tensors;
    std::vector<std::pair<Storage, Storage>> storages;
};

bool only_makes_a_view(const FunctionSchema &schema) {
    const AliasInfo *alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return alias && !alias->isWrite();
}

/* Whether the host waits for the stream: to get a value, or to learn the size of the result. */
bool synchronizes(const OperatorHandle &op, const torch::jit::Stack &stack) {
    if (op.schema().name() == "aten::copy_")
        return !stack.back().toBool() && stack.end()[-3].toTensor().is_cuda() != stack.end()[-2].toTensor().is_cuda();
    return op.hasTag(at::Tag::data_dependent_output) || op.schema().name() == "aten::nonzero";
}

void run_on_cpu(const OperatorHandle &op, torch::jit::Stack *stack) {
    const FunctionSchema &schema = op.schema();
    bool uses_values = !LAYOUT.count(schema.name()) && !only_makes_a_view(schema);
    Twins twins(schema.name().c_str(), uses_values);
    bool waits = synchronizes(op, *stack);
    auto first = stack->end() - (ptrdiff_t)schema.arguments().size();
    for (const Argument &argument : schema.arguments()) {
        *first = twins.to_host(*first, argument.alias_info() && argument.alias_info()->isWrite());
        ++first;
    }
    if (!twins.device)
        twins.to_host(IValue(Device(kCUDA)), false);
    std::optional<Turn> turn;
    if (uses_values)
        turn.emplace();
    twins.note_uses();
    {
        /* What the CPU's kernel calls in turn is no business of autograd or of any mode. */
        impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset |
                                            python_ks | functorch_transforms_ks);
        op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    }
    twins.take_changes();
    for (auto result = stack->end() - (ptrdiff_t)schema.returns().size(); result != stack->end(); ++result)
        *result = twins.to_device(*result);
    turn.reset();
    if (waits)
        impl::getDeviceGuardImpl(kCUDA)->getStream(*twins.device).synchronize();
}

void record_stream(Tensor &tensor, Stream stream) {
    impl::getDeviceGuardImpl(kCUDA)->recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

} // namespace

/* The operators that have a kernel of their own for the CPU have one for CUDA too. */
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    for (const OperatorName &name : Dispatcher::singleton().getAllOpNames()) {
        bool has_kernel = Dispatcher::singleton().findOp(name)->hasKernelForDispatchKey(DispatchKey::CPU);
        if (name.getNamespace() == "aten" && (has_kernel || name.name == "aten::copy_"))
            if (name.name != "aten::copy_" || name.overload_name.empty())
                library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
    library.impl("record_stream", record_stream);
}
