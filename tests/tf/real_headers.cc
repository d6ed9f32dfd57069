// Compiles only if our declarations agree with TensorFlow's and XLA's own.
#include <algorithm>

#include "../../frameworks/tensorflow/native/call.h"

// Whether a table has the first hvd_dtypes, under these numbers. The tests of collectives
// check the opaque types, which older headers lack.
constexpr bool agrees(std::span<const hvd::tensorflow::TypeNumber> table,
                      std::span<const int> numbers) {
  int ours = 0;
  return std::ranges::all_of(numbers, [&](int theirs) {
    const auto row = std::ranges::find(table, theirs, &hvd::tensorflow::TypeNumber::theirs);
    return row != table.end() && row->ours == ours++;
  });
}

#if __has_include("tensorflow/c/kernels.h")
// clang-format off
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"
#include "tensorflow_api.h"
#include "transfer.h"
// clang-format on

constexpr std::array<int, 15> kInTensorFlow{
    TF_BOOL,   TF_INT8, TF_INT16,    TF_INT32, TF_INT64,  TF_UINT8,     TF_UINT16,    TF_UINT32,
    TF_UINT64, TF_HALF, TF_BFLOAT16, TF_FLOAT, TF_DOUBLE, TF_COMPLEX64, TF_COMPLEX128};
static_assert(agrees(hvd::tensorflow::kDataTypes, kInTensorFlow));
#elif defined(NEEDS_TENSORFLOW)
#error "TensorFlow's headers are missing"
#endif

#ifdef NEEDS_XLA
#include "xla/ffi/api/c_api.h"
#include "xla_api.h"

#define SAME(ours, field, theirs, their_field) \
  static_assert(offsetof(hvd::xla::ours, field) == offsetof(XLA_FFI_##theirs, their_field))

SAME(Version, minor, Api_Version, minor_version);
SAME(Metadata, traits, Metadata, traits);
SAME(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME(Buffer, dims, Buffer, dims);
SAME(Buffers, items, Args, args);
SAME(Buffers, items, Rets, rets);
SAME(Attributes, items, Attrs, attrs);
SAME(ErrorArguments, code, Error_Create_Args, errc);
SAME(DestroyArguments, error, Error_Destroy_Args, error);
SAME(RegisterArguments, execute, Handler_Register_Args, bundle.execute);
SAME(StreamArguments, stream, Stream_Get_Args, stream);
SAME(Api, create_error, Api, XLA_FFI_Error_Create);
SAME(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
SAME(Api, register_handler, Api, XLA_FFI_Handler_Register);
SAME(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME(CallFrame, context, CallFrame, ctx);
SAME(CallFrame, attributes, CallFrame, attrs);
static_assert(sizeof(hvd::xla::RegisterArguments) >= sizeof(XLA_FFI_Handler_Register_Args));
static_assert(hvd::xla::MetadataExtension::kType == XLA_FFI_Extension_Metadata);

constexpr std::array<int, 15> kInXla{
    XLA_FFI_DataType_PRED, XLA_FFI_DataType_S8,  XLA_FFI_DataType_S16,  XLA_FFI_DataType_S32,
    XLA_FFI_DataType_S64,  XLA_FFI_DataType_U8,  XLA_FFI_DataType_U16,  XLA_FFI_DataType_U32,
    XLA_FFI_DataType_U64,  XLA_FFI_DataType_F16, XLA_FFI_DataType_BF16, XLA_FFI_DataType_F32,
    XLA_FFI_DataType_F64,  XLA_FFI_DataType_C64, XLA_FFI_DataType_C128};
static_assert(agrees(hvd::xla::kDataTypes, kInXla));
#endif
