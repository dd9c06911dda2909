// The driver's state. One mutex guards all of it, and is released only to wait or to run work.
#pragma once
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "../ptx/abi.h"

#define TRY(expression) \
    do { \
        if (int status_ = (expression)) return status_; \
    } while (0)

namespace standin {

using Lock = std::unique_lock<std::mutex>;
using Work = std::function<int()>;  // Runs without the lock. A status other than 0 is a fault.
constexpr int MAX_DEVICES = 8;

struct Stream;
using StreamPtr = std::shared_ptr<Stream>;

// A place in a stream: reached once that many of its operations have finished.
struct Mark {
    StreamPtr stream;
    uint64_t position = 0;
    bool reached() const;
};

// What the counters call a piece of work. Ordering has no kind, and is not counted.
struct Label {
    std::string kind, name;
};

struct Node {
    Label label;
    Work work;
    std::set<int> after;
};

struct Capture {
    Stream *origin;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    std::vector<Node> nodes;
    std::vector<StreamPtr> members;
    bool invalidated = false, ended = false;
};

struct Stream {
    struct Operation {
        std::vector<Mark> after;
        Work work;
    };
    int device, priority = 0;
    bool is_legacy = false, is_blocking = true, has_thread = false;
    std::deque<Operation> queue;
    uint64_t issued = 0, finished = 0;
    std::condition_variable arrival, progress;
    std::shared_ptr<Capture> capture;
    std::set<int> frontier;  // While capturing: the nodes that the next one follows.
};

struct Device {
    std::string context_made_by;  // Empty until something needs the device's context.
    int sticky = 0;
    uint32_t peers = 0;
    size_t allocated = 0;
    StreamPtr legacy;
    std::vector<std::weak_ptr<Stream>> streams;
};

struct Injection {
    int status, times, after;
};

struct State {
    std::mutex mutex;
    int device_count;
    long jitter;  // Microseconds.
    bool used = false, forked = false;
    Device devices[MAX_DEVICES];
    std::set<std::shared_ptr<Capture>> captures;
    std::map<std::string, Injection, std::less<>> injections;
    std::map<std::string, uint64_t, std::less<>> calls;
    std::map<std::string, uint64_t> launches[MAX_DEVICES];  // By "kind name".
};
State &state();

// devices.cpp
enum Needs { NOTHING, DRIVER, CONTEXT };  // CONTEXT makes the current device's, if need be.
// Runs the body of an exported function under the lock, unless the call is to fail first.
int enter(const char *name, Needs needs, const std::function<int(Lock &)> &body);
inline cudaError_t runtime(const char *name, Needs needs, const std::function<int(Lock &)> &body) {
    return cudaError_t(enter(name, needs, body));
}
int current_device();
bool has_context();
long setting(const char *name, long otherwise);
uint64_t nanoseconds();

// streams.cpp
int find_stream(cudaStream_t handle, StreamPtr &stream);
// Counts and queues `work`, or adds it to the stream's capture.
int submit(const StreamPtr &stream, Label label, Work work);
// For work that computes, which must be on a stream of the current device.
int launch(cudaStream_t handle, Label label, Work work);
Mark enqueue(const StreamPtr &stream, Work work, std::vector<Mark> after = {});
int wait_for(Lock &lock, const Mark &mark);
int drain(Lock &lock, int device);

// graphs.cpp
int refuse_if_capturing(Stream &stream);
int check_implicit_order(const Stream &stream);
int check_unsafe_call();
int check_device_wait(int device);

// memory.cpp
void describe_memory(int device, Block &block);
bool is_registered(uint64_t address);
bool can_reach(int device, const void *address);

// loader.cpp
struct Image {
    const ModuleInfo *info;
    uint64_t start, size;
};
int load_ptx(const char *ptx, Image &image);

// blocks.cpp
int run_grid(const KernelInfo &kernel, const Image &image, Block block);

}  // namespace standin
