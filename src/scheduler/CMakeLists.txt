target_sources(freenorm_planner PRIVATE work_queues.cpp)
