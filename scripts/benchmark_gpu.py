"""Time training on a GPU against this machine's CPU, and against nn.Embedding + Adam on that GPU. It needs no Spark.

usage: python scripts/benchmark_gpu.py [--ratings-count N] [--seed N] [--rank N] [--models blf,...] [--steps]
"""

import argparse

import torch

from benchmarks.gpu import compare_epoch_runners, compare_training, generate_dataset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--ratings-count", type=int, default=100_000_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rank", type=int, default=64)
parser.add_argument("--models", default="blf,fpmc-v,tdlf-v,combined")
parser.add_argument("--steps", action="store_true", help="also time an epoch with Triton, eager and compiled torch")
options = parser.parse_args()

print(f"{options.ratings_count:,} ratings, seed {options.seed}, rank {options.rank}, {torch.cuda.get_device_name()}")
source, test = generate_dataset(options.ratings_count, options.seed)
for model in options.models.split(","):
    compare_training(source, test, model=model, rank=options.rank)
if options.steps:
    compare_epoch_runners(source, model="blf", rank=options.rank)
