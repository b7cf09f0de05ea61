// Takes the norms out of an ONNX file.
//
// usage: convert MODEL.onnx DATA_FOLDER OUT.onnx
#include <dyt/onnx.hpp>
#include <exception>
#include <iostream>

int main(int count, char** words) {
  if (count != 4) {
    std::cerr << "usage: convert MODEL.onnx DATA_FOLDER OUT.onnx\n";
    return 2;
  }
  try {
    const dyt::onnx::Conversion result = dyt::onnx::convert(words[1], {words[2]}, words[3]);
    const dyt::onnx::Figure& figure = result.quality.measures.front();
    std::cout << "replaced " << result.replaced.size() << " norms by " << result.method << '\n'
              << figure.title << ": " << figure.mean << '\n'
              << "verdict: " << result.quality.verdict << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
