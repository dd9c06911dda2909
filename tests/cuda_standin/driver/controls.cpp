// What tests may see and do that CUDA has no call for. `package/__init__.py` wraps these.
#include <unistd.h>

#include <future>
#include <utility>

#include "core.h"

using namespace standin;

static int interpose(cudaStream_t handle, Work work) {
    Lock lock(state().mutex);
    StreamPtr stream;
    TRY(find_stream(handle, stream));
    enqueue(stream, std::move(work));
    return 0;
}

// One "count name" on each line, valid until this thread asks again.
template <class Counts>
static const char *report(const Counts &counts) {
    static thread_local std::string text;
    Lock lock(state().mutex);
    text.clear();
    for (auto &[name, count] : counts) text += std::to_string(count) + " " + name + "\n";
    return text.c_str();
}

extern "C" {

void *standin_lapack;

const char *standin_launches(int device) { return report(state().launches[device]); }
const char *standin_calls() { return report(state().calls); }
int standin_device_count() { return state().device_count; }

const char *standin_context_made_by(int device) {
    Lock lock(state().mutex);
    return state().devices[device].context_made_by.c_str();
}

int standin_delay(cudaStream_t stream, double seconds) {
    return interpose(stream, [=] {
        return std::this_thread::sleep_for(std::chrono::duration<double>(seconds)), 0;
    });
}

int standin_hold(cudaStream_t stream, double limit, std::promise<void> **gate) {
    std::shared_future<void> opened = (*gate = new std::promise<void>)->get_future();
    return interpose(stream,
                     [=] { return opened.wait_for(std::chrono::duration<double>(limit)), 0; });
}

void standin_release(std::promise<void> *gate) {
    gate->set_value();
    delete gate;
}

// Returns the earlier setting.
int standin_jitter(int microseconds) {
    Lock lock(state().mutex);
    return std::exchange(state().jitter, microseconds);
}

int standin_fault(cudaStream_t stream, int status) {
    return interpose(stream, [=] { return status; });
}

// Returns how many failures of an earlier injection were left.
int standin_fail(const char *call, int status, int times, int after) {
    Lock lock(state().mutex);
    Injection &injection = state().injections[call];
    int left = injection.times;
    injection = {status, times, after};
    return left;
}

void standin_recover(int device) {
    Lock lock(state().mutex);
    drain(lock, device);
    state().devices[device].sticky = 0;
}
}
