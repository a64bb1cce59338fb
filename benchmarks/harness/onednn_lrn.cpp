// Times oneDNN's LRN, forward and backward, for benchmarks/lrn.py.
// Usage: onednn_lrn BATCH CHANNELS IMAGE_SIZE IS_CHANNELS_LAST SIZE BETA
// It reads x and dy from standard input, and writes y, dx and the minimum time in ms, all as float32.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <dnnl.hpp>

using namespace dnnl;
using Clock = std::chrono::steady_clock;

int main(int, char** argv) {
    const memory::dims shape = {atoi(argv[1]), atoi(argv[2]), atoi(argv[3]), atoi(argv[3])};
    const auto format = atoi(argv[4]) ? memory::format_tag::nhwc : memory::format_tag::nchw;
    const int size = atoi(argv[5]);
    const float alpha = 1, beta = atof(argv[6]), k = 1;

    engine cpu(engine::kind::cpu, 0);
    stream cpu_stream(cpu);
    const memory::desc data_md(shape, memory::data_type::f32, format);
    const auto lrn_algorithm = algorithm::lrn_across_channels;
    const lrn_forward::primitive_desc forward_pd({prop_kind::forward_training, lrn_algorithm, data_md, size, alpha, beta, k}, cpu);
    const lrn_forward forward(forward_pd);
    const lrn_backward backward({{lrn_algorithm, data_md, data_md, size, alpha, beta, k}, cpu, forward_pd});
    memory x(data_md, cpu), y(data_md, cpu), dy(data_md, cpu), dx(data_md, cpu), workspace(forward_pd.workspace_desc(), cpu);
    for (auto& input : {x, dy})
        if (!fread(input.get_data_handle(), data_md.get_size(), 1, stdin)) return 1;

    float min_ms = 1e9;
    const auto deadline = Clock::now() + std::chrono::milliseconds(450);
    for (int iteration = 0; iteration < 3 || Clock::now() < deadline; iteration++) {
        const auto start = Clock::now();
        forward.execute(cpu_stream, {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}, {DNNL_ARG_WORKSPACE, workspace}});
        backward.execute(cpu_stream, {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_SRC, dx}, {DNNL_ARG_WORKSPACE, workspace}});
        cpu_stream.wait();
        min_ms = std::min(min_ms, std::chrono::duration<float, std::milli>(Clock::now() - start).count());
    }
    for (auto& output : {y, dx}) fwrite(output.get_data_handle(), data_md.get_size(), 1, stdout);
    fwrite(&min_ms, sizeof min_ms, 1, stdout);
}
