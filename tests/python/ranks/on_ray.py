"""Runs launched.py in two actors on each node of a Ray cluster: on_ray.py FOLDER HEAD."""

import os
import sys
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_cpus=1)
class Rank:
    def train(self, folder, variables):
        os.environ.update(variables)
        import launched

        launched.main(folder)


if __name__ == "__main__":
    folder, head = Path(sys.argv[1]), sys.argv[2]
    ray.init(f"{head}:6379", _node_ip_address=head)
    nodes = sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"] != head)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes for _ in range(2)]
    actors = [Rank.options(scheduling_strategy=place).remote() for place in places]
    job = {"WORLD_SIZE": str(len(actors)), "LOCAL_RANK": "0", "MASTER_ADDR": head, "MASTER_PORT": "29500"}
    ray.get([actor.train.remote(folder, job | {"RANK": str(rank)}) for rank, actor in enumerate(actors)])
