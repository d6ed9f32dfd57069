/* Passes and receives the C API's structures, as a program that was built for a release does. */
#include <horovod/horovod.h>
#include <stdio.h>

static hvd_handle run(hvd_collective collective, int32_t process_set, float* value) {
  const int64_t rows = 1;
  const hvd_tensor tensor = {
      .data = value, .shape = &rows, .ndim = 1, .dtype = HVD_FLOAT32, .device_type = HVD_CPU};
  hvd_request request = hvd_request_defaults(collective);
  request.process_set = process_set;
  request.inputs = &tensor;
  request.tensor_count = 1;
  hvd_handle handle = NULL;
  if (hvd_submit(&request, &handle) != HVD_OK || hvd_wait(handle) != HVD_OK) {
    puts(hvd_last_error());
  }
  return handle;
}

int main(void) {
  const int32_t last = 1;
  const hvd_rank_list set = {&last, 1};
  hvd_init_options options = hvd_init_defaults();
  options.process_sets = &set;
  options.process_set_count = 1;
  hvd_place place;
  if (hvd_init(&options) != HVD_OK || hvd_get_place(&place) != HVD_OK) return 1;

  float own = 10.0F * (float)(place.rank + 1);
  float mean = own;
  hvd_release(run(HVD_ALLREDUCE, HVD_GLOBAL_PROCESS_SET, &mean));
  hvd_handle gathering = run(HVD_ALLGATHER, HVD_GLOBAL_PROCESS_SET, &own);
  hvd_tensor gathered;
  if (hvd_take_output(gathering, 0, &gathered) != HVD_OK) return 1;
  if (place.rank == last) hvd_release(run(HVD_ALLREDUCE, 1, &own));

  hvd_counters counters;
  if (hvd_get_counters(&counters) != HVD_OK) return 1;
  const float* all = gathered.data;
  printf("rank %d of %d: mean %g, gathered %g %g, alone %g, operations %d\n", place.rank,
         place.size, mean, all[0], all[1], own, (int)counters.operations);
  hvd_free(gathered.data);
  hvd_release(gathering);
  return 0;
}
