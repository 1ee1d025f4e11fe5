# Two CPU processes on loopback; the command also needs --use_cpu true.
# MULTI_GPU is no mistake: under MULTI_CPU, accelerate starts only one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
