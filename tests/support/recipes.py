"""Recipes for a cluster."""

import json

from stillhouse.store import locate
from stillhouse.store.copying import copy_in

EVERYTHING = {
    "nodes": 3,
    "gpus_per_node": 8,
    "cpu": 48,
    "memory": "400Gi",
    "jobs": {"evaluate": {"nodes": 1, "gpus_per_node": 1}},
    "resources": {"rdma/ib": 1},
    "scratch": "200Gi",
    "cache_claim": "models",
    "images": {job: f"registry.example.com/{job}@sha256:{64 * 'a'}" for job in ("collect", "train", "evaluate")},
    "pull_secrets": ["registry"],
    "secret": "credentials",
    "service_account": "default",
    "s3_endpoint": "http://minio.storage:9000",
    "env": {"NCCL_DEBUG": "WARN", "NCCL_IB_PKEY": 1, "TOKENIZERS_PARALLELISM": False, "A": "1e3", "B": "$(HOME) y"},
    "queue": "research",
    "node_selector": {"pool": "n"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "pushgateway": "http://pushgateway:9091",
    "pod_patch": {
        "metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "ib"}},
        "spec": {"containers": [{"name": "pytorch", "imagePullPolicy": "Always"}], "enableServiceLinks": None},
    },
}
REMOTE = ["store=s3://bucket/store", "model.path=org/model", "data={train: 's3://bucket/a', eval: 's3://bucket/b'}"]


def cluster(**settings):
    return f"cluster={json.dumps(settings)}"


def in_bucket(project, bucket):
    """Uploads the project's model and data, and returns the settings that name them."""
    copy_in(project.model, locate(f"{bucket}/model"), into=False)
    for split in ("train", "eval"):
        locate(f"{bucket}/{split}/first.jsonl").upload(project.folder / f"{split}.jsonl")
    places = {"store": "store", "model.path": "model", "data.train": "train", "data.eval": "eval"}
    return [f"{key}={bucket}/{name}" for key, name in places.items()]
