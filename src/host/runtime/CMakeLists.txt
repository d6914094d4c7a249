target_sources(freenorm PRIVATE cublaslt.cpp device_facts.cpp launch.cpp)
