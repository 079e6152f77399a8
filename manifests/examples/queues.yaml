# Two teams on 48 GPUs. Each may borrow what the other leaves idle.
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelQueue
metadata:
  name: research
spec:
  namespaces: [research, research-*]
  gpus: {guaranteed: 32}
  gpuTypes:
    - {product: H100, guaranteed: 16, limit: 24}
  weight: 2
---
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelQueue
metadata:
  name: product
spec:
  namespaces: [product]
  gpus: {guaranteed: 16, limit: 32}
