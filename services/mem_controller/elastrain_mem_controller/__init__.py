"""The memory controller: says what each device can offer and what each worker needs."""
