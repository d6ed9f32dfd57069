controller: gloo
params:
  fusion_threshold_mb: 32
  bucket_mb: 0.5
  hierarchical_allreduce: false
  hierarchical_allgather: no
  torus_allreduce: true
  cycle_time_ms: 3.5
  cache_capacity: 2_048
autotune:
  enabled: true
  log_file: trials.csv
  warmup_samples: 5
  steps_per_sample: 20
  bayes_opt_max_samples: 50
  gaussian_process_noise: 0.9
timeline:
  filename: my timeline.json
  mark_cycles: true
stall_check:
  enabled: false
  warning_time_seconds: 120
  shutdown_time_seconds: 240
library_options:
  mpi_threads_disable: true
  num_nccl_streams: 2
  thread_affinity: [0, 1, 0]
  gloo_timeout_seconds: 60
logging:
  level: ERROR
  hide_timestamp: true
