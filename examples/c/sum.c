/* Adds up the ranks through the C API:  horovodrun -np 3 ./sum */
#include <horovod/horovod.h>
#include <stdio.h>

static int report(void) {
  fprintf(stderr, "%s\n", hvd_last_error());
  return 1;
}

int main(void) {
  hvd_place place;
  if (hvd_init(NULL) != HVD_OK || hvd_get_place(&place) != HVD_OK) return report();

  int32_t value = place.rank;
  const hvd_tensor tensor = {.data = &value, .dtype = HVD_INT32, .device_type = HVD_CPU};
  hvd_request request = hvd_request_defaults(HVD_ALLREDUCE);
  request.name = "ranks";
  request.inputs = &tensor;
  request.tensor_count = 1;
  request.op = HVD_SUM;

  hvd_handle handle = NULL;
  if (hvd_submit(&request, &handle) != HVD_OK || hvd_wait(handle) != HVD_OK) return report();
  hvd_release(handle);
  printf("sum %d\n", value);
  return 0;
}
