"""What runs inside a job. It needs only NumPy, cloudpickle and the job's own framework."""
