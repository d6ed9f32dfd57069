#include "call.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>

namespace hvd::tensorflow {

OpCall::OpCall(std::string_view text) {
  const auto read = [&](auto& field) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), field);
    if (error != std::errc() || end == text.end()) {
      throw horovod::Exception(HVD_INVALID_ARGUMENT,
                               "the op was not made by horovod.tensorflow; build the graph again");
    }
    text = {end + 1, text.end()};
  };
  read(collective);
  read(process_set);
  read(argument);
  read(prescale);
  read(postscale);
  read(flags);
  read(by_iteration);
  key = text;
}

hvd_request OpCall::request(std::span<const hvd_tensor> inputs,
                            std::span<const hvd_tensor> outputs) const {
  hvd_request request = hvd_request_defaults(HVD_ALLREDUCE);
  request.collective = collective;
  request.process_set = process_set;
  request.name = key.empty() ? nullptr : key.c_str();
  request.inputs = inputs.data();
  request.outputs = keeps_shape() ? outputs.data() : nullptr;
  request.tensor_count = static_cast<int32_t>(inputs.size());
  request.op = request.root_rank = argument;
  request.prescale = prescale;
  request.postscale = postscale;
  request.flags = flags;
  return request;
}

int32_t find_dtype(std::span<const TypeNumber> numbers, int number) {
  const auto found = std::ranges::find(numbers, number, &TypeNumber::theirs);
  if (found == numbers.end()) {
    throw horovod::Exception(HVD_INVALID_ARGUMENT, "a tensor's type cannot be sent; cast it first");
  }
  return found->ours;
}

ErrorCode code_of(const std::exception& error) {
  using enum ErrorCode;
  const auto* const ours = dynamic_cast<const horovod::Exception*>(&error);
  switch (ours == nullptr ? HVD_SYSTEM_ERROR : ours->status()) {
    case HVD_INVALID_ARGUMENT:
      return invalid_argument;
    case HVD_NOT_INITIALIZED:
    case HVD_MISMATCH:
      return failed_precondition;
    case HVD_INTERRUPTED:
      return cancelled;
    default:
      return unknown;
  }
}

void* find_in_tensorflow(const char* symbol) {
  for (const char* name : {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"}) {
    void* const library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
    if (void* const found = library == nullptr ? nullptr : dlsym(library, symbol)) return found;
  }
  return nullptr;
}

}  // namespace hvd::tensorflow
