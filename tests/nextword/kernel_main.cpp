// Runs one job of the portable kernel from standard input to standard output, for other processors.
#include <cstdio>
#include <cstdlib>

#include "portable.cpp"

template <class Value>
Value* read_array() {
    std::int64_t bytes;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(1);
    void* values = std::aligned_alloc(64, round_up(bytes, 64));
    if (std::fread(values, bytes, 1, stdin) != 1) std::exit(1);
    return static_cast<Value*>(values);
}

int main() {
    const auto* sizes = read_array<std::int64_t>();  // the shape's four, the batches, the weights
    const auto* rates = read_array<float>();         // the input's scale, the rate, the clip norm
    const Shape shape{sizes[0], sizes[1], sizes[2], sizes[3], rates[0]};
    const Job job{read_array<float>(),        read_array<float>(),
                  read_array<std::int32_t>(), read_array<std::int32_t>(),
                  read_array<std::int32_t>(), sizes[4],
                  rates[1],                   1,
                  rates[2],                   false,
                  true};
    if (!fedpriv_train(fedpriv_create(&shape), &job)) return 1;
    std::fwrite(job.update, sizeof(float), sizes[5], stdout);
}
