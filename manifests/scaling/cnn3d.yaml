# A 3D CNN on generated volumes, for `autostage scale --cluster nodes.yaml` or a machine with GPUs.
# cnn3d.py, beside this file, is the ConfigMap cnn3d-code.
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelJob
metadata:
  name: cnn3d
spec:
  entrypoint: cnn3d:job
  params: {edge: 128, channels: 32, depth: 2, volumes: 100000}
  code: {configMap: cnn3d-code}
  training: {steps: 1000, globalBatchSize: 32, precision: bf16, loaderWorkers: 4}
  devices: {type: gpu, min: 1, max: 8}
  template:
    spec:
      containers:
        - name: trainer
          resources:
            requests: {cpu: 8}
