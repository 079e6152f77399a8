# A 3D CNN small enough for `autostage scale --measure` on a laptop.
# cnn3d.py, beside this file, is the ConfigMap cnn3d-code.
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelJob
metadata:
  name: cnn3d-cpu
spec:
  entrypoint: cnn3d:job
  params: {edge: 16, channels: 8, depth: 2, volumes: 10000}
  code: {configMap: cnn3d-code}
  training: {steps: 200, globalBatchSize: 16}
  devices: {type: cpu, min: 1, max: 2}
