"""omnictl for sglang-omni. The replica runs beside the coordinator, and a worker in each stage that holds a model."""
