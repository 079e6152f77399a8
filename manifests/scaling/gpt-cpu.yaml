# A GPT small enough for `autostage scale --measure` on a laptop.
# gpt.py, beside this file, is the ConfigMap gpt-code.
apiVersion: autostage.dev/v1alpha1
kind: AutoParallelJob
metadata:
  name: gpt-cpu
spec:
  entrypoint: gpt:job
  params: {layers: 2, width: 128, context: 64, vocabulary: 256, sequences: 10000}
  code: {configMap: gpt-code}
  training: {steps: 200, globalBatchSize: 16, maxGradNorm: 1.0}
  devices: {type: cpu, min: 1, max: 2}
