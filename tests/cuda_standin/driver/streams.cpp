// Streams: each is a queue that a thread of its own works through.
#include <unistd.h>

#include <algorithm>
#include <random>

#include "core.h"

namespace standin {

static auto &handles = *new std::map<cudaStream_t, StreamPtr>;

bool Mark::reached() const { return !stream || stream->finished >= position; }

static StreamPtr new_stream(int device) {
    auto stream = std::make_shared<Stream>();
    stream->device = device;
    auto &known = state().devices[device].streams;
    std::erase_if(known, [](auto &other) { return other.expired(); });
    known.push_back(stream);
    return stream;
}

int find_stream(cudaStream_t handle, StreamPtr &stream) {
    static thread_local StreamPtr per_thread[MAX_DEVICES];
    int device = current_device();
    if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
        bool is_legacy = handle != cudaStreamPerThread;
        StreamPtr &slot = is_legacy ? state().devices[device].legacy : per_thread[device];
        if (!slot) (slot = new_stream(device))->is_legacy = is_legacy;
        stream = slot;
    } else if (handles.count(handle)) {
        stream = handles[handle];
    } else {
        return cudaErrorInvalidResourceHandle;
    }
    return state().devices[stream->device].sticky;
}

int wait_for(Lock &lock, const Mark &mark) {
    if (!mark.stream) return 0;
    mark.stream->progress.wait(lock, [&] { return mark.reached(); });
    return state().devices[mark.stream->device].sticky;
}

static void serve(StreamPtr stream) {
    std::minstd_rand random(nanoseconds());
    Lock lock(state().mutex);
    int &sticky = state().devices[stream->device].sticky;
    auto has_work = [&] { return !stream->queue.empty(); };
    while (stream->arrival.wait_for(lock, std::chrono::seconds(1), has_work)) {
        Stream::Operation operation = std::move(stream->queue.front());
        stream->queue.pop_front();
        for (const Mark &mark : operation.after) wait_for(lock, mark);
        if (operation.work && !sticky) {
            long jitter = state().jitter;
            lock.unlock();
            if (jitter) usleep(random() % jitter);
            int status = operation.work();
            lock.lock();
            if (!sticky) sticky = status;
        }
        stream->finished++;
        stream->progress.notify_all();
    }
    stream->has_thread = false;
}

// The unfinished work that the legacy stream and the blocking streams owe each other.
static std::vector<Mark> implicit_order(const Stream &stream) {
    std::vector<Mark> marks;
    if (!stream.is_blocking) return marks;
    for (auto &weak : state().devices[stream.device].streams) {
        StreamPtr other = weak.lock();
        bool is_tied = other && other->is_blocking && other->is_legacy != stream.is_legacy;
        if (is_tied && other->finished < other->issued) marks.push_back({other, other->issued});
    }
    return marks;
}

Mark enqueue(const StreamPtr &stream, Work work, std::vector<Mark> after) {
    for (Mark &mark : implicit_order(*stream)) after.push_back(mark);
    stream->queue.push_back({std::move(after), std::move(work)});
    if (!stream->has_thread) std::thread(serve, stream).detach();
    stream->has_thread = true;
    stream->arrival.notify_one();
    return {stream, ++stream->issued};
}

int submit(const StreamPtr &stream, Label label, Work work) {
    TRY(check_implicit_order(*stream));
    if (Capture *capture = stream->capture.get()) {
        if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
        capture->nodes.push_back({std::move(label), std::move(work), stream->frontier});
        stream->frontier = {int(capture->nodes.size()) - 1};
        return 0;
    }
    state().launches[stream->device][label.kind + " " + label.name]++;
    enqueue(stream, std::move(work));
    return 0;
}

int launch(cudaStream_t handle, Label label, Work work) {
    StreamPtr stream;
    TRY(find_stream(handle, stream));
    if (stream->device != current_device()) return cudaErrorInvalidResourceHandle;
    return submit(stream, std::move(label), std::move(work));
}

int drain(Lock &lock, int device) {
    std::vector<Mark> marks;
    for (auto &weak : state().devices[device].streams)
        if (StreamPtr stream = weak.lock()) marks.push_back({stream, stream->issued});
    for (const Mark &mark : marks) wait_for(lock, mark);
    return state().devices[device].sticky;
}

// What must be reached for a stream to count as idle.
static int backlog(cudaStream_t handle, std::vector<Mark> &marks) {
    StreamPtr stream;
    TRY(find_stream(handle, stream));
    TRY(refuse_if_capturing(*stream));
    TRY(check_implicit_order(*stream));
    TRY(check_unsafe_call());
    if (stream->is_legacy) marks = implicit_order(*stream);
    marks.push_back({stream, stream->issued});
    return 0;
}

static int create(cudaStream_t *handle, unsigned flags, int priority) {
    StreamPtr stream = new_stream(current_device());
    stream->is_blocking = !(flags & cudaStreamNonBlocking);
    stream->priority = std::clamp(priority, -5, 0);
    handles[ *handle = reinterpret_cast<cudaStream_t>(stream.get())] = stream;
    return 0;
}

}  // namespace standin
using namespace standin;

// A default stream belongs to the current device. Any other stream brings its own context.
static Needs needs_of(cudaStream_t handle) {
    return handle > cudaStreamPerThread ? DRIVER : CONTEXT;
}

cudaError_t cudaStreamCreate(cudaStream_t *handle) {
    return runtime(__func__, CONTEXT, [&](Lock &) -> int { return create(handle, 0, 0); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    return runtime(__func__, CONTEXT, [&](Lock &) -> int { return create(handle, flags, 0); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned flags, int priority) {
    return runtime(__func__, CONTEXT,
                   [&](Lock &) -> int { return create(handle, flags, priority); });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    return runtime(__func__, DRIVER, [&](Lock &) -> int {
        return handles.erase(handle) ? cudaSuccess : cudaErrorInvalidResourceHandle;
    });
}

cudaError_t cudaStreamGetFlags(cudaStream_t handle, unsigned *flags) {
    return runtime(__func__, needs_of(handle), [&](Lock &) -> int {
        StreamPtr stream;
        TRY(find_stream(handle, stream));
        *flags = stream->is_blocking ? cudaStreamDefault : cudaStreamNonBlocking;
        return 0;
    });
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority) {
    return runtime(__func__, needs_of(handle), [&](Lock &) -> int {
        StreamPtr stream;
        TRY(find_stream(handle, stream));
        *priority = stream->priority;
        return 0;
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    return runtime(__func__, needs_of(handle), [&](Lock &lock) -> int {
        std::vector<Mark> marks;
        TRY(backlog(handle, marks));
        for (const Mark &mark : marks) TRY(wait_for(lock, mark));
        return 0;
    });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    return runtime(__func__, needs_of(handle), [&](Lock &) -> int {
        std::vector<Mark> marks;
        TRY(backlog(handle, marks));
        return std::ranges::all_of(marks, &Mark::reached) ? cudaSuccess : cudaErrorNotReady;
    });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void *data) {
    return runtime(__func__, needs_of(handle), [&](Lock &) -> int {
        StreamPtr stream;
        TRY(find_stream(handle, stream));
        return submit(stream, {"host", "function"}, [=] { return function(data), 0; });
    });
}

cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t function, void *data,
                                  unsigned) {
    return runtime(__func__, needs_of(handle), [&](Lock &) -> int {
        StreamPtr stream;
        TRY(find_stream(handle, stream));
        TRY(refuse_if_capturing(*stream));
        return submit(stream, {"host", "callback"},
                      [=] { return function(handle, cudaSuccess, data), 0; });
    });
}
