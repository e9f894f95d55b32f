// Runs a BERT-like folder from `mixq build --runtime onnxruntime`, and prints the start of the first token's output.
//
//   c++ -std=c++17 embed.cc -I "$ORT/include" -L "$ORT/lib" -lonnxruntime -o embed
//   ./embed minilm-gpu 101 7592 2088 102
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: embed FOLDER TOKEN_ID...");
  const std::string folder = arguments[1];

  Ort::Env environment;
  Ort::SessionOptions options;
  options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions{});
  options.RegisterCustomOpsLibrary((folder + "/libmixq_ops.so").c_str());  // Only this line is particular to MixQ.
  Ort::Session session(environment, (folder + "/model.onnx").c_str(), options);

  std::vector<int64_t> ids, mask(count - 2, 1), segments(count - 2, 0);
  for (int i = 2; i < count; i++) ids.push_back(std::stoll(arguments[i]));
  const int64_t shape[] = {1, count - 2};
  const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<Ort::Value> inputs;
  for (auto* values : {&ids, &mask, &segments})
    inputs.push_back(Ort::Value::CreateTensor(host, values->data(), values->size(), shape, 2));

  const char* input_names[] = {"input_ids", "attention_mask", "token_type_ids"};
  const char* output_name = "last_hidden_state";
  const auto outputs = session.Run(Ort::RunOptions{}, input_names, inputs.data(), 3, &output_name, 1);
  const bool half = outputs[0].GetTensorTypeAndShapeInfo().GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
  for (int i = 0; i < 8; i++)
    std::cout << (half ? outputs[0].GetTensorData<Ort::Float16_t>()[i].ToFloat() : outputs[0].GetTensorData<float>()[i])
              << (i < 7 ? ' ' : '\n');
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
