// Devices, their contexts, error states, and what every call does on its way in.
#include <cuda.h>
#include <pthread.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core.h"

namespace standin {

static thread_local int selected = 0, last_error = 0;
static thread_local bool bound = false;

int current_device() { return selected; }
bool has_context() { return bound; }

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text && *text ? atol(text) : otherwise;
}

uint64_t nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static int count_devices() {
    int present = std::min<long>(setting("CUDA_STANDIN_DEVICES", 2), MAX_DEVICES), count = 0;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return present;
    for (char *end;; visible = end + (*end == ','), count++) {
        long index = strtol(visible, &end, 10);
        if (end == visible || index < 0 || index >= present) return std::min(count, present);
    }
}

State &state() {
    // Never destroyed, since the threads of streams outlive `main`.
    static State *only = [] {
        auto *made = new State;
        made->device_count = count_devices();
        made->jitter = setting("CUDA_STANDIN_JITTER_US", 0);
        pthread_atfork([] { state().mutex.lock(); }, [] { state().mutex.unlock(); },
                       [] { state().forked = state().used, state().mutex.unlock(); });
        return made;
    }();
    return *only;
}

static void make_context(int device, const char *cause) {
    std::string &made_by = state().devices[device].context_made_by;
    if (made_by.empty()) made_by = cause;
}

static int admit(const char *name, Needs needs) {
    State &all = state();
    auto counter = all.calls.find(name);
    (counter == all.calls.end() ? all.calls[name] : counter->second)++;
    if (needs == NOTHING) return 0;
    if (all.forked) return cudaErrorInitializationError;
    if (!all.device_count) return cudaErrorNoDevice;
    all.used = true;
    auto injection = all.injections.find(name);
    if (injection != all.injections.end() && injection->second.times > 0 &&
        injection->second.after-- <= 0) {
        injection->second.times--;
        return injection->second.status;
    }
    if (needs == DRIVER) return 0;
    make_context(selected, name);
    bound = true;
    return all.devices[selected].sticky;
}

int enter(const char *name, Needs needs, const std::function<int(Lock &)> &body) {
    Lock lock(state().mutex);
    int status = admit(name, needs);
    if (!status) status = body(lock);
    if (status && status != cudaErrorNotReady) last_error = status;
    return status;
}

static int check_index(int device) {
    return device >= 0 && device < state().device_count ? 0 : cudaErrorInvalidDevice;
}

static int attribute(cudaDeviceAttr which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return 8;
        case cudaDevAttrMultiProcessorCount: return 4;
        case cudaDevAttrWarpSize: return WARP_SIZE;
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 163 << 10;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrTotalConstantMemory: return 65536;
        case cudaDevAttrClockRate: return 1000000;
        case cudaDevAttrUnifiedAddressing:
        case cudaDevAttrCanMapHostMemory:
        case cudaDevAttrConcurrentKernels:
        case cudaDevAttrManagedMemory: return 1;
        default: return 0;
    }
}

static const char *error_name(int status) {
#define NAME(error) \
    case cudaError##error: return "cudaError" #error;
    switch (status) {
        NAME(InvalidValue)
        NAME(MemoryAllocation)
        NAME(InitializationError)
        NAME(NoDevice)
        NAME(InvalidDevice)
        NAME(InvalidKernelImage)
        NAME(DeviceUninitialized)
        NAME(InvalidPtx)
        NAME(PeerAccessUnsupported)
        NAME(InvalidResourceHandle)
        NAME(IllegalState)
        NAME(SymbolNotFound)
        NAME(NotReady)
        NAME(IllegalAddress)
        NAME(LaunchOutOfResources)
        NAME(PeerAccessAlreadyEnabled)
        NAME(PeerAccessNotEnabled)
        NAME(Assert)
        NAME(HostMemoryNotRegistered)
        NAME(MisalignedAddress)
        NAME(LaunchFailure)
        NAME(NotSupported)
        NAME(StreamCaptureUnsupported)
        NAME(StreamCaptureInvalidated)
        NAME(StreamCaptureMerge)
        NAME(StreamCaptureUnmatched)
        NAME(StreamCaptureUnjoined)
        NAME(StreamCaptureIsolation)
        NAME(StreamCaptureImplicit)
        NAME(CapturedEvent)
        NAME(StreamCaptureWrongThread)
        case cudaSuccess: return "cudaSuccess";
        default: return "cudaErrorUnknown";
    }
}

}  // namespace standin
using namespace standin;

const char *cudaGetErrorName(cudaError_t status) { return error_name(status); }
const char *cudaGetErrorString(cudaError_t status) {
    return status == cudaErrorMemoryAllocation ? "out of memory" : "reported by the CUDA stand-in";
}
CUresult cuGetErrorName(CUresult status, const char **text) {
    return *text = error_name(status), CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult status, const char **text) {
    return *text = cudaGetErrorString(cudaError_t(status)), CUDA_SUCCESS;
}

cudaError_t cudaGetLastError() {
    int status = last_error;
    last_error = 0;
    return cudaError_t(status);
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) {
    return runtime(__func__, DRIVER,
                   [&](Lock &) -> int { return *count = state().device_count, 0; });
}

cudaError_t cudaGetDevice(int *device) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int { return *device = selected, 0; });
}

// Since CUDA 12, selecting a device makes its context.
cudaError_t cudaSetDevice(int device) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int {
        TRY(check_index(device));
        make_context(selected = device, "cudaSetDevice");
        bound = true;
        return 0;
    });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int device) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int {
        *value = attribute(which);
        return check_index(device);
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int {
        *properties = {};
        strcpy(properties->name, "CUDA stand-in");
        properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
        properties->warpSize = WARP_SIZE;
        properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
        properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
        properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
        properties->totalGlobalMem = setting("CUDA_STANDIN_MEMORY_MIB", 8192) << 20;
        return check_index(device);
    });
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int {
        snprintf(text, size, "0000:%02x:00.0", device);
        return check_index(device);
    });
}

cudaError_t cudaDeviceSynchronize() {
    return runtime(__func__, CONTEXT, [&](Lock &lock) -> int {
        TRY(check_device_wait(selected));
        return drain(lock, selected);
    });
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int {
        *can = device != peer && setting("CUDA_STANDIN_PEER_ACCESS", 1);
        TRY(check_index(device));
        return check_index(peer);
    });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
    return runtime(__func__, CONTEXT, [&](Lock &) -> int {
        TRY(check_index(peer));
        if (peer == selected) return cudaErrorInvalidDevice;
        if (!setting("CUDA_STANDIN_PEER_ACCESS", 1)) return cudaErrorPeerAccessUnsupported;
        uint32_t &peers = state().devices[selected].peers;
        if (peers >> peer & 1) return cudaErrorPeerAccessAlreadyEnabled;
        make_context(peer, "cudaDeviceEnablePeerAccess");
        peers |= 1 << peer;
        return 0;
    });
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
    return runtime(__func__, CONTEXT, [&](Lock &) -> int {
        TRY(check_index(peer));
        uint32_t &peers = state().devices[selected].peers;
        if (!(peers >> peer & 1)) return cudaErrorPeerAccessNotEnabled;
        peers &= ~(1 << peer);
        return 0;
    });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = bound ? reinterpret_cast<CUcontext>(&state().devices[selected]) : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    bound = context;
    selected = bound ? reinterpret_cast<Device *>(context) - state().devices : 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = selected;
    return bound ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}
