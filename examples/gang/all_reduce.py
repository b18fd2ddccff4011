"""Each member of a gang has a number, and PyTorch's all-reduce gives all of them the sum."""

import json
import os
import urllib.request

import torch
import torch.distributed as dist

dist.init_process_group("gloo")  # It reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which Nexus sets.
number = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(number)
print("the sum is", number.item())
dist.destroy_process_group()

if os.environ["RANK"] == "0":
    result = json.dumps({"sum": number.item()}).encode()
    report = urllib.request.Request(
        os.environ["NEXUS_RESULT_URL"], result, {"Content-Type": "application/json"}
    )
    urllib.request.urlopen(report, timeout=60).close()
