# The test platform's pipeline of three stages. Its diffusion stage runs in other processes, on two ranks.
pipeline: tiny_stages
async_chunk: false
stages:
  - &autoregressive
    stage_id: 0
    devices: "0"
    max_model_len: 256
    block_size: 32
    kv_cache_memory_bytes: 8388608
    enable_prefix_caching: true
  - <<: *autoregressive
    stage_id: 1
    devices: "1"
  - stage_id: 2
    devices: "2,3"
    model_class_name: QwenImagePipeline
    distributed_executor_backend: mp
    tensor_parallel_size: 2
