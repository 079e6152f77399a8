# An imagined cluster for `--cluster`: four nodes with eight A100s each. For a real one, save what
# `kubectl get nodes -o yaml` prints. The nodes talk over TCP, or over InfiniBand with
# `--values charts/autostage/examples/infiniband.yaml`.
apiVersion: v1
kind: NodeList
items:
  - metadata:
      name: gpu-1
      labels: &labels
        nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
        nvidia.com/gpu.count: "8"
        nvidia.com/gpu.memory: "81920"
        feature.node.kubernetes.io/pci-15b3.present: "true"
    status: &status
      allocatable: {cpu: "96", memory: 1000Gi, pods: "110", nvidia.com/gpu: "8", rdma/rdma_shared_device_a: "63"}
      conditions: [{type: Ready, status: "True"}]
  - {metadata: {name: gpu-2, labels: *labels}, status: *status}
  - {metadata: {name: gpu-3, labels: *labels}, status: *status}
  - {metadata: {name: gpu-4, labels: *labels}, status: *status}
