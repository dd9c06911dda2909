// CUB's routines over a whole array, which ship in CuPy's wheel as GPU code.
//
// These take the place of the functions of CuPy's cupy_cub.cu, and keep its treatment of NaN. The
// choice between CUB and a plain kernel, and the scratch memory, remain CuPy's own.
#include <algorithm>
#include <complex>
#include <cstdio>

#include "../driver/core.h"
#include "numbers.h"

using namespace standin;

namespace {

enum Operation { SUM, MIN, MAX, ARGMIN, ARGMAX, CUMSUM, CUMPROD, PROD };
constexpr size_t SCRATCH = 1;

// Calls `action` with a null pointer to the type that CuPy gives this number.
template <class Action>
int with_type(int dtype, Action action) {
    auto among = [&]<class... Types>() {
        int index = 0;
        return ((index++ == dtype && (action(static_cast<Types *>(nullptr)), true)) || ...);
    };
    bool is_known =
        among.template operator()<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t,
                                  uint64_t, Half, float, double, std::complex<float>,
                                  std::complex<double>, bool>();
    return is_known ? cudaSuccess : cudaErrorNotSupported;
}

// CuPy ignores CUB's status, so a refusal would pass in silence if it were only returned.
void queue(const char *name, cudaStream_t stream, int dtype, auto action) {
    Work work = [=] { return with_type(dtype, action); };
    int status = runtime(name, CONTEXT,
                         [&](Lock &) -> int { return launch(stream, {"library", name}, work); });
    if (status) fprintf(stderr, "cuda-standin: %s failed with status %d\n", name, status);
}

bool is_less(auto a, auto b) { return a < b; }
template <class T>
bool is_less(std::complex<T> a, std::complex<T> b) {
    return std::pair(a.real(), a.imag()) < std::pair(b.real(), b.imag());
}

// Halves are rounded at every step, as on a GPU.
template <class T>
T combine(int operation, T a, T b) {
    if constexpr (std::is_integral_v<T>)
        return operation == SUM || operation == CUMSUM ? uint64_t(a) + b : uint64_t(a) * b;
    else
        return operation == SUM || operation == CUMSUM ? T(a + b) : T(a * b);
}

// By halves, since a GPU's threads form a tree, whose error grows more slowly than a loop's.
template <class T>
T total(int operation, const T *x, size_t count) {
    if (count < 2) return count ? *x : T(operation == PROD);
    size_t half = count / 2;
    return combine(operation, total(operation, x, half), total(operation, x + half, count - half));
}

// The first NaN, or else the first of the least or the greatest.
template <class T>
int extreme(int operation, const T *x, int count) {
    bool wants_least = operation == MIN || operation == ARGMIN;
    int best = 0;
    for (int index = 1; index < count && x[best] == x[best]; index++)
        if (x[index] != x[index] ||
            (wants_least ? is_less(x[index], x[best]) : is_less(x[best], x[index])))
            best = index;
    return best;
}

void reduce(const char *name, void *x, void *y, int rows, int length, cudaStream_t stream,
            int operation, int dtype) {
    queue(name, stream, dtype, [=]<class T>(T *) {
        for (int index = 0; index < rows; index++) {
            const T *row = static_cast<T *>(x) + size_t(index) * length;
            T *result = static_cast<T *>(y) + index;
            if (operation == SUM || operation == PROD)
                *result = combine(operation, T(operation == PROD), total(operation, row, length));
            else if (operation == MIN || operation == MAX)
                *result = row[extreme(operation, row, length)];
            else  // A pair of index and value, of which CuPy reads only the index.
                *static_cast<int *>(y) = extreme(operation, row, length);
        }
    });
}

// A bin holds its lower edge, and not its upper one. Without `edges`, they are 0, 1, 2 and so on.
void histogram(void *x, void *y, int levels, void *edges, size_t count, cudaStream_t stream,
               int dtype) {
    queue("cub_histogram", stream, dtype, [=]<class T>(T *) {
        using Edge = std::conditional_t<std::is_integral_v<T>, double, T>;
        if constexpr (std::is_convertible_v<T, double>) {
            auto *bins = static_cast<int64_t *>(y);
            auto *first = static_cast<Edge *>(edges);
            std::fill_n(bins, levels - 1, 0);
            for (size_t index = 0; index < count; index++) {
                double sample = static_cast<T *>(x)[index], bin = sample;
                if (edges) bin = std::upper_bound(first, first + levels, sample) - first - 1;
                if (bin >= 0 && bin < levels - 1) bins[size_t(bin)]++;
            }
        }
    });
}

}  // namespace

void cub_device_reduce(void *, size_t &, void *x, void *y, int count, cudaStream_t stream,
                       int operation, int dtype) {
    reduce("cub_reduce", x, y, 1, count, stream, operation, dtype);
}

void cub_device_segmented_reduce(void *, size_t &, void *x, void *y, int rows, int length,
                                 cudaStream_t stream, int operation, int dtype) {
    reduce("cub_segmented_reduce", x, y, rows, length, stream, operation, dtype);
}

void cub_device_scan(void *, size_t &, void *x, void *y, int count, cudaStream_t stream,
                     int operation, int dtype) {
    queue("cub_scan", stream, dtype, [=]<class T>(T *) {
        T *from = static_cast<T *>(x), *to = static_cast<T *>(y);
        for (int index = 0; index < count; index++)
            to[index] = index ? combine(operation, to[index - 1], from[index]) : from[0];
    });
}

void cub_device_histogram_range(void *, size_t &, void *x, void *y, int levels, void *edges,
                                size_t count, cudaStream_t stream, int dtype) {
    histogram(x, y, levels, edges, count, stream, dtype);
}

void cub_device_histogram_even(void *, size_t &, void *x, void *y, int levels, int, int,
                               size_t count, cudaStream_t stream, int dtype) {
    histogram(x, y, levels, nullptr, count, stream, dtype);
}

size_t cub_device_reduce_get_workspace_size(void *, void *, int, cudaStream_t, int, int) {
    return SCRATCH;
}
size_t cub_device_segmented_reduce_get_workspace_size(void *, void *, int, int, cudaStream_t, int,
                                                      int) {
    return SCRATCH;
}
size_t cub_device_scan_get_workspace_size(void *, void *, int, cudaStream_t, int, int) {
    return SCRATCH;
}
size_t cub_device_histogram_range_get_workspace_size(void *, void *, int, void *, size_t,
                                                     cudaStream_t, int) {
    return SCRATCH;
}
size_t cub_device_histogram_even_get_workspace_size(void *, void *, int, int, int, size_t,
                                                    cudaStream_t, int) {
    return SCRATCH;
}
