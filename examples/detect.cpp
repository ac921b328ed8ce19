// Runs an end-to-end export on raw BGR frames from stdin. docs/export.md has the commands.
#include <cstdio>
#include <openvino/runtime/core.hpp>

int main(int argc, char** argv) {
    if (argc != 2) return std::fputs("usage: detect MODEL.onnx < FRAMES\n", stderr), 2;
    auto model = ov::Core().compile_model(argv[1], "CPU", ov::hint::inference_precision(ov::element::f32));
    auto request = model.create_infer_request();
    auto image = request.get_input_tensor();
    for (int frame = 0; std::fread(image.data(), image.get_byte_size(), 1, stdin); ++frame) {
        request.infer();
        auto detections = request.get_output_tensor();  // rows of left, top, right, bottom, score and class
        for (auto *row = detections.data<float>(), *end = row + detections.get_size(); row != end; row += 6)
            std::printf("%d %.2f %.2f %.2f %.2f %.4f %.0f\n", frame, row[0], row[1], row[2], row[3], row[4], row[5]);
    }
}
